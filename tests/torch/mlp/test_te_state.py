"""What the FP8 blocks keep: delayed scaling's history under evaluation, checkpoints and graphs, and FP8 weights."""

import contextlib
import copy
import functools
import itertools
import pickle
import weakref

import pytest
import torch
from torch.testing import assert_close as close
from torch.utils.checkpoint import checkpoint

import cupy_rmsnorm.torch as ours
from cupy_rmsnorm.torch import te
from cupy_rmsnorm.torch._mlp import _support

from ...support.blocks import build, relative_errors
from ...support.te import BF16, RECIPES, step

same = functools.partial(close, rtol=0, atol=0)


def small(device, **options):
    return build(device, 64, 96, 0.1, params_dtype=BF16, **options)


def test_evaluation_does_not_age_the_gradients_history(fp8_device):
    (block, x), recipe = small(fp8_device), te.DelayedScaling(amax_history_len=8)

    def train(block, evaluations):
        for size in (1, 1, 1 / 16):
            step(block, x, recipe, lambda block, x, size=size: block(x) * size)
        for _ in range(evaluations):
            with torch.no_grad(), te.autocast(recipe=recipe):
                block(x)
        return step(block, x, recipe), block.state_dict()["fp8_amax_history"][:, 4:]

    (found, history), (wanted, wanted_history) = train(copy.deepcopy(block), 10), train(block, 0)
    assert max(relative_errors(found, wanted)) < 0.1
    assert history[1:].equal(wanted_history[1:])


def test_calibrating_keeps_the_precision_and_gives_the_next_step_its_scales(fp8_device):
    (block, x), recipe = small(fp8_device), te.DelayedScaling(amax_history_len=4)
    for each in (None, recipe):
        with torch.no_grad(), te.autocast(enabled=False, calibrating=True, recipe=each):
            y = block(x)
        assert y.equal(block(x)) and ("fp8_scale" in block.state_dict()) == (each is recipe)
    step(block, x, recipe)
    factors = block.state_dict()["fp8_scale"]
    close(factors[[1, 3]], 448 / torch.stack([block.fc1_weight.abs().max(), block.fc2_weight.abs().max()]).float())
    assert (factors[[0, 2]] > 10).all() and factors[4:].eq(1).all()


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("kinds", [*itertools.product((False, True), repeat=2)], ids=str)
def test_nested_checkpoints_have_their_forwards_scales(fp8_device, kinds, is_inside):
    """The block runs three times in each, twice within the inner one. All forwards precede the first backward."""
    (plain, x), context = small(fp8_device), te.autocast(recipe=te.DelayedScaling(amax_history_len=8))

    def train(block, outer, inner):
        call = context(block) if is_inside else block

        def layers(x):
            return call(inner(lambda x: call(3 * call(x)), x).sin())

        losses = [(outer if is_inside else context(outer))(layers, gain * x).sum() for gain in (1, 4, 16)]
        for loss in losses:
            loss.backward(retain_graph=True)
        losses[0].backward()
        return [parameter.grad.float() for parameter in block.parameters()], block.state_dict()["fp8_scale"]

    found = train(copy.deepcopy(plain), *(functools.partial(checkpoint, use_reentrant=each) for each in kinds))
    wanted = train(plain, *[lambda function, x: function(x)] * 2)
    # A parameter's gradients are added up in another order.
    assert max(relative_errors(found[0], wanted[0])) < 0.01 and found[1].equal(wanted[1])


def test_a_checkpoint_of_an_unknown_kind_is_served_only_where_there_is_no_doubt(fp8_device):
    def recomputed(block, recipes):
        for recipe in recipes:
            with te.autocast(recipe=recipe):
                y = block(x)
        again = []
        y.register_hook(lambda _: again.append(block(x)))
        y.sum().backward()
        return again[0].equal(y)

    block, x = small(fp8_device)
    assert recomputed(copy.deepcopy(block), [None, None])
    with pytest.raises(RuntimeError, match="has run with several recipes"):
        recomputed(copy.deepcopy(block), [te.Float8CurrentScaling(True), None])
    with pytest.raises(RuntimeError, match="tells which forward it repeats"):
        recomputed(block, [te.DelayedScaling()])


class Layer(torch.nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm, self.mlp = torch.nn.RMSNorm(64, 1e-6).to(mlp.fc1_weight), mlp

    def forward(self, x):
        x = x + x.sin()
        return x + self.mlp(self.norm(x))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="fusing needs torch 2.7")
@pytest.mark.parametrize("recipe", [None, te.DelayedScaling()], ids=["current", "delayed"])
def test_a_block_in_a_fused_layer_in_a_reentrant_checkpoint(fp8_device, recipe):
    block, x = small(fp8_device)
    found = []
    for fuse in (False, "always"):
        model = torch.nn.ModuleList(Layer(copy.deepcopy(block)) for _ in range(2))
        ours.patch(model, fuse=fuse)
        for _ in range(2):
            found.append(step(model[0], x, recipe, functools.partial(checkpoint, use_reentrant=True)))
    assert max(relative_errors(found[3], found[1])) < 0.01


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: type(recipe).__name__)
def test_features_that_are_not_adjacent(fp8_device, recipe):
    block = build(fp8_device, 128, 128, 0.1, params_dtype=BF16)[0]
    x = torch.randn(128, 128, device=fp8_device, dtype=BF16).t()
    found, wanted = (step(copy.deepcopy(block), each.requires_grad_(), recipe) for each in (x, x.detach().contiguous()))
    assert found[0].equal(wanted[0]) and max(relative_errors(found, wanted)) < 0.01


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch has no GEMM with block scales")
def test_block_scaling_on_an_older_cuda_is_refused_by_name():
    _support._check_block_gemms(90, "12.10")
    with pytest.raises(RuntimeError, match=r"Float8BlockScaling needs a torch that was built for CUDA 12\.9"):
        _support._check_block_gemms(90, "12.8")


def test_loading_writes_into_the_tensors_that_a_graph_would_hold(fp8_device):
    block, x = small(fp8_device)
    with te.fp8_model_init():
        in_fp8 = te.LayerNormMLP(64, 96, params_dtype=BF16, device=fp8_device)

    def held():
        return [each.data_ptr() for each in (block._amaxes.history, block._amaxes.factors, *in_fp8.fc1_weight.parts())]

    step(block, x, te.DelayedScaling(amax_history_len=4))
    before, state = held(), copy.deepcopy(block.state_dict())
    step(block, x, te.DelayedScaling(amax_history_len=2))
    block.load_state_dict(state), in_fp8.load_state_dict(state)
    block.load_state_dict(block.state_dict())
    assert held() == before
    same(block.state_dict(), state)


@pytest.mark.gpu
@pytest.mark.parametrize("is_first", [None, False])
def test_a_graph_replays_after_loading(is_first):
    (block, x), context = small("cuda"), te.autocast(recipe=te.DelayedScaling(amax_history_len=4))
    call, graph = torch.no_grad()(context(block)), torch.cuda.CUDAGraph()
    for _ in range(6):
        wanted = call(x, True)
    state = copy.deepcopy(block.state_dict())
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        y = call(x, is_first)
    block.load_state_dict(state)
    call(x, True)
    others = [torch.full((size,), 7.0, device="cuda") for size in (6, 24, 1536) * 200]  # they take what was freed
    graph.replay()
    assert y.equal(wanted) and all(each.eq(7).all() for each in others)


# ---- Weights in FP8 that train.


def quantized_twin(device, **options):
    """And a plain block with the same values."""
    plain, x = small(device, **options)
    with te.quantized_model_init():
        block = te.LayerNormMLP(64, 96, params_dtype=BF16, device=device, **options)
    block.load_state_dict(plain.state_dict())
    assert 0.01 < relative_errors([block.fc1_weight], [plain.fc1_weight])[0] < 0.04
    plain.load_state_dict(block.state_dict())
    return block, plain, x


def test_they_get_the_gradients_of_their_values(fp8_device):
    block, plain, x = quantized_twin(fp8_device)
    values, scale = block.fc1_weight.parts()
    assert (block.fc1_weight.dtype, values.dtype, scale.numel()) == (BF16, torch.float8_e4m3fn, 1)
    same(*(step(each, x, None, te.autocast(False)(lambda block, x: block(x))) for each in (block, plain)))
    same(*(step(each, x, te.MXFP8BlockScaling()) for each in (block, plain)))
    for recipe in (None, te.DelayedScaling()):
        assert max(relative_errors(*(step(each, x, recipe) for each in (block, plain)))) < 0.15
    assert type(block.fc1_weight.grad) is torch.Tensor and block.fc1_weight.grad.dtype == BF16

    block, plain, x = quantized_twin(fp8_device, fuse_wgrad_accumulation=True)
    for each in (block, plain):
        for weight in (each.fc1_weight, each.fc2_weight):
            weight.main_grad = torch.ones(weight.shape, device=fp8_device)
        each(x).sum().backward()
    assert block.fc2_weight.main_grad.equal(plain.fc2_weight.main_grad) and block.fc2_weight.grad is None


WRITES = {
    "SGD": lambda weight: torch.optim.SGD([weight], lr=0.5).step(),
    "Adam": lambda weight: torch.optim.Adam([weight], lr=0.05).step(),
    "Adam, foreach": lambda weight: torch.optim.Adam([weight], lr=0.05, foreach=True).step(),
    "AdamW, fused": lambda weight: torch.optim.AdamW([weight], lr=0.05, fused=True).step(),
    "a master weight": lambda weight: weight.data.copy_(100 * weight.grad.float()),
    "a flat piece": lambda weight: weight.detach().view(-1)[70:900].copy_(weight.grad.view(-1)[:830]),
    "columns": lambda weight: weight.detach().t()[3:9].mul_(2),
    "rows by index": lambda weight: weight.data.__setitem__([1, 4], 3),
    "out": lambda weight: torch.add(weight.data, weight.grad, out=weight.data),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_whatever_is_written_is_quantised_again(device, write):
    block, plain, x = quantized_twin(device)
    before, address = plain.fc1_weight.clone(), block.fc1_weight.parts()[0].data_ptr()
    for each in (block, plain):
        each(x).sin().sum().backward()
        write(each.fc1_weight)
    assert (
        relative_errors([block.fc1_weight], [plain.fc1_weight])[0]
        < 0.04
        < relative_errors([before], [plain.fc1_weight])[0]
    )
    assert block.fc1_weight.parts()[0].data_ptr() == address
    plain.load_state_dict(block.state_dict())
    same(block(x), plain(x))


def assign_by_accelerate(block, new):
    pytest.importorskip("accelerate").utils.set_module_tensor_to_device(block, "fc1_weight", new.device, new)


def assign_as_a_vector(block, new):
    torch.nn.utils.vector_to_parameters(new.flatten(), [block.fc1_weight])


def write_into_an_assigned_buffer(block, new):
    """As Megatron and DeepSpeed keep parameters."""
    buffer = new.new_zeros(8 + new.numel())
    block.fc1_weight.data = buffer[8:].view_as(new)
    block(new[:2])
    buffer[8:] = new.flatten()


def write_into_the_state_dict(block, new):
    state = block.state_dict()
    block(new[:2])
    state["fc1_weight"].data.copy_(new)


def assign_and_put_back(block, new):
    block.fc1_weight.data = new.clone()
    kept, block.fc1_weight.data = block.fc1_weight.data, torch.zeros_like(new)
    block.fc1_weight.data = kept


def fill_in_halves(block, new):
    state = copy.deepcopy(block.state_dict())
    with torch.no_grad(), deterministic():
        block.to_empty(device=new.device)  # with NaN for garbage
        for name, parameter in block.named_parameters():
            values = new if name == "fc1_weight" else state[name]
            parameter[:5].copy_(values[:5]), parameter[5:].copy_(values[5:])


def overwrite_an_infinity(block, new):
    with torch.no_grad():
        block.fc1_weight.copy_(new)
        block.fc1_weight[0] = torch.inf
        block.fc1_weight[0] = new[0]


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


ROUTES = [assign_by_accelerate, assign_as_a_vector, write_into_an_assigned_buffer, write_into_the_state_dict]
ROUTES += [assign_and_put_back, fill_in_halves, overwrite_an_infinity]


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.__name__)
def test_a_write_by_any_route_reaches_the_weight(device, route):
    block, plain, x = quantized_twin(device)
    new = plain.fc1_weight.detach().flip(0) * 4  # which FP8 holds exactly
    route(block, new.clone())
    plain.fc1_weight.data = new
    for each in (block, copy.deepcopy(block)):
        same(each(x), plain(x))
        assert each.fc1_weight.parts()[0].element_size() == 1 and each.fc1_weight.requires_grad
    assert isinstance(block.fc1_weight, torch.nn.Parameter) and block.fc1_weight.equal(new)


def test_a_state_dict_follows_the_weight_and_is_let_go(device):
    block, _, x = quantized_twin(device)
    state = block.state_dict()
    block.fc1_weight.data.mul_(2)
    assert state["fc1_weight"].equal(block.fc1_weight.dequantize())
    memory = weakref.ref(state.pop("fc1_weight").untyped_storage())
    block(x)
    assert memory() is None


def test_data_of_another_dtype_and_views_that_copy_in_inference_mode(device):
    block, plain, _ = quantized_twin(device)
    with torch.inference_mode():
        assert block.fc1_weight.t().reshape(-1).equal(plain.fc1_weight.t().reshape(-1))
    block.fc1_weight.data = block.fc1_weight.data.float()
    assert block.fc1_weight.dtype == torch.float32 and block.fc1_weight.equal(plain.fc1_weight.float())
    with pytest.raises(TypeError, match="must be a tensor of floats"):
        block.fc1_weight.data = plain.fc1_weight.int()


def test_they_are_copied_moved_and_saved_whole(device):
    block, _, x = quantized_twin(device)
    weight, wanted = block.fc1_weight, block(x).detach()
    weight.main_grad = "kept"
    with te.quantized_model_init():
        assigned = te.LayerNormMLP(64, 96, params_dtype=BF16, device="meta")
    assigned.load_state_dict(block.state_dict(), assign=True)
    for other in copy.deepcopy(block), pickle.loads(pickle.dumps(block)), assigned, block.float().cpu().to(x):
        assert type(other.fc1_weight) is type(weight) and isinstance(other.fc1_weight, torch.nn.Parameter)
        assert other.fc1_weight.requires_grad and other(x).equal(wanted)
    assert block.fc1_weight is weight and weight.main_grad == "kept" and "QuantizedWeight" in repr(weight)
    assert {type(each) for each in (*block.state_dict().values(), weight.detach().clone())} == {torch.Tensor}
    with torch.inference_mode():
        assert block(x).equal(wanted) and weight.t()[0].equal(block.state_dict()["fc1_weight"][:, 0])
    y = block(x)
    with torch.no_grad():
        weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("init", [te.quantized_model_init, te.fp8_model_init])
def test_their_first_values_can_be_preserved(init):
    torch.manual_seed(1)
    plain = te.LayerNormLinear(16, 16, device="cpu")
    torch.manual_seed(1)
    with init(preserve_high_precision_init_val=True):
        block = te.LayerNormLinear(16, 16, device="cpu")
    assert block.weight.get_high_precision_init_val().equal(plain.weight)
    assert not block.state_dict()["weight"].equal(plain.weight)
    block.weight.clear_high_precision_init_val()
    assert block.weight.get_high_precision_init_val() is None
