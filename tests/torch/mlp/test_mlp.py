"""LayerNormMLP against the same block in plain torch."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close as close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from cupy_rmsnorm.torch import LayerNormMLP, fp8_autocast
from cupy_rmsnorm.torch._mlp import _magnitudes, _precision, _quantize

from ...support.backends import installed
from ...support.blocks import ACTIVATIONS, both, build, relative_errors, written_out
from ...support.torch_operations import results


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("activation", [*ACTIVATIONS, "clamped_swiglu"])
def test_it_matches_plain_torch(device, activation, normalization):
    close(*both(*build(device, activation=activation, normalization=normalization)))


@pytest.mark.parametrize(
    "options",
    [
        {"bias": False, "zero_centered_gamma": True, "normalization_eps": 0.5, "seq_length": 4, "ub_name": "fc1"},
        {"activation": "clamped_swiglu", "activation_params": {"limit": 2.0, "alpha": 1.0}, "hidden": 7, "ffn": 13},
    ],
    ids=str,
)
def test_options(device, options):
    block, x = build(device, **options)
    assert block.eps == options.get("normalization_eps", 1e-5)
    close(*both(block, x))
    block.fc1_weight.requires_grad_(False), block.layer_norm_weight.requires_grad_(False)
    close(*both(block, x))
    assert block(x[:0]).shape == (0, 8, x.shape[-1]) and block(x)._base is None


@pytest.mark.parametrize(
    ("dtype", "autocast", "ffn"), [(torch.bfloat16, False, 32), (torch.float16, False, 13), (torch.float32, True, 32)]
)
def test_narrow_dtypes(device, dtype, autocast, ffn):
    block, x = build(device, ffn=ffn, std=0.3, activation="geglu", params_dtype=dtype)
    found = both(block, x, torch.autocast(device, torch.bfloat16, enabled=autocast)(block.forward))[0]
    assert found[0].dtype == (torch.bfloat16 if autocast else dtype) and found[-1].dtype == dtype
    assert max(relative_errors(found[:-1], both(block.double(), x.double())[1][:-1])) < 0.05


def test_returned_bias_and_norm_output(device):
    block, x = build(device, return_bias=True, return_layernorm_output=True)
    leaves = [x, *block.parameters()]

    def fused(x, *_):
        output, bias, normalised = block(x)
        return (output + bias) * normalised

    close(results(fused, leaves), results(lambda x, *_: torch.mul(*written_out(block, x)), leaves))
    close(*(results(lambda x, f=f: f(x)[-1], [x]) for f in (block, lambda x: written_out(block, x))))


def test_it_saves_only_its_input_and_fc1s_output(device):
    (block, x), saved = build(device, activation="swiglu"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        block(x)
    assert [t.shape for t in saved if not isinstance(t, torch.nn.Parameter)] == [x.shape, (32, 64)]


@pytest.mark.parametrize("delays", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_go_into_main_grad(device, delays, dtype):
    block, x = build(device, params_dtype=dtype, fuse_wgrad_accumulation=True, delay_wgrad_compute=delays)
    plain, weights = copy.deepcopy(block), (block.fc1_weight, block.fc2_weight)
    plain.fuse_wgrad_accumulation = plain.delay_wgrad_compute = False
    plain(x).sum().backward()
    with pytest.raises(RuntimeError, match="fc1_weight needs a main_grad"):
        block(x).sum().backward()
    for weight in weights:
        weight.main_grad = torch.full_like(weight, torch.nan, dtype=torch.float32)
    weights[1].grad_added_to_main_grad, weights[1].zero_out_wgrad = False, True
    for is_first in (True, False, None):
        block(x, is_first_microbatch=is_first).sum().backward()
    assert weights[0].main_grad.isnan().all() == delays == getattr(weights[0], "skip_backward_post_hook", False)
    for _ in range(3):
        block.backward_dw()
    errors = relative_errors(
        [weight.main_grad / 3 for weight in weights], [plain.fc1_weight.grad, plain.fc2_weight.grad]
    )
    assert max(errors) < torch.finfo(dtype).eps * 2
    assert weights[0].grad is None and weights[1].grad_added_to_main_grad and not weights[1].grad.any()


def test_megatrons_fsdp_marks(device):
    block, x = build(device, fuse_wgrad_accumulation=True)
    wanted = torch.autograd.grad(written_out(block, x)[0].sum(), [block.fc1_weight, block.fc2_weight])
    first, second = (torch.ones_like(each) for each in wanted)
    block.fc1_weight.main_grad, block.fc1_weight.overwrite_main_grad = first, True
    block.fc2_weight.get_main_grad = lambda: second
    block(x).sum().backward()
    close((first, second - 1), wanted)


@pytest.mark.parametrize("return_bias", [False, True])
def test_delayed_gradients_accumulate(device, return_bias):
    (block, x), calls = build(device, delay_wgrad_compute=True, return_bias=return_bias), []
    block.register_wgrad_accumulation_and_reduce_hooks(lambda: calls.append(1))
    delayed = [parameter for name, parameter in block.named_parameters() if name.startswith("fc")]
    wanted = torch.autograd.grad(written_out(block, x)[0].sum(), delayed)
    for _ in range(2):
        (torch.add(*block(x)) if return_bias else block(x)).sum().backward()
    assert all(parameter.grad is None for parameter in delayed) and block.layer_norm_weight.grad is not None
    for passes in (1, 2):
        block.backward_dw()
        close([parameter.grad / passes for parameter in delayed], wanted)
    assert calls == [1, 1]
    with pytest.raises(RuntimeError, match="no backward pass is waiting"):
        block.backward_dw()


def test_a_parametrized_weight_trains_unless_it_is_delayed(device):
    block, x = build(device)
    torch.nn.utils.parametrizations.weight_norm(block, "fc1_weight")
    close(*both(block, x))
    block.delay_wgrad_compute = True
    with pytest.raises(RuntimeError, match="fc1_weight is computed"):
        block(x)


def test_saved_tensors_may_come_back_in_another_layout(device):
    block, x = build(device, activation="swiglu")
    wanted = both(block, x)[1]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.transpose(0, -1).contiguous(), lambda t: t.transpose(0, -1)
    ):
        close(both(block, x)[0], wanted)


def test_a_trace_of_both_directions_replays(device):
    block, x = build(device, activation="swiglu")
    traced = make_fx(lambda x: results(block, [x]))(x)
    other = torch.randn_like(x).requires_grad_()
    close(tuple(traced(other)), results(block, [other]))


def test_a_checkpoint_that_saves_everything(device):
    block, x = build(device, activation="swiglu")
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    close(*both(block, x, lambda x: checkpoint(block, x, use_reentrant=False, context_fn=contexts)))


def test_compiled_autograd(device):
    block, x = build(device, activation="swiglu")
    leaves = [x, *block.parameters()]
    wanted, loss = torch.autograd.grad(written_out(block, x)[0].sum(), leaves), block(x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    close([leaf.grad for leaf in leaves], wanted)


def test_initialisation_and_state_dicts():
    forks = []

    class Tracker:
        def fork(self, *name):
            forks.append(name)
            return contextlib.nullcontext()

    options = {"get_rng_state_tracker": Tracker, "rng_tracker_name": "experts", "init_method": torch.nn.init.ones_}
    block = LayerNormMLP(64, 256, device="meta", zero_centered_gamma=True, tp_size=2, set_parallel_mode=True, **options)
    block.to_empty(device="cpu").reset_parameters()
    assert forks == [("experts",)] * 2 and block.fc1_weight.eq(1).all() and block.ln_weight.eq(0).all()
    assert block.fc2_weight.shape == (64, 128) and block.fc2_weight.std().item() == pytest.approx(0.023, rel=0.05)
    assert (block.fc1_weight.partition_dim, block.fc2_weight.partition_dim, block.fc1_bias.tensor_model_parallel) == (
        0,
        1,
        True,
    )
    with pytest.raises(RuntimeError, match="tp_size is 2, but there is no tp_group"):
        block(torch.ones(2, 64))

    source, x = build("cpu")
    theirs = {f"0.{name}": tensor for name, tensor in source.state_dict().items()} | {
        "0._extra_state": torch.ones(3).byte()
    }
    for state in (theirs, {name.replace("layer_norm_weight", "ln_weight"): tensor for name, tensor in theirs.items()}):
        model = torch.nn.Sequential(build("cpu")[0])
        model.load_state_dict(state, strict=True)
        close(pickle.loads(pickle.dumps(model))(x), source(x))
        assert "0._extra_state" in state


@pytest.mark.parametrize(
    "options",
    [
        {"symmetric_ar_type": "multimem_all_reduce"},
        {"symmetric_ar_type": "ring"},
        {"activation": "tanh"},
        {"activation_params": {"limit": 1.0}},
        {"normalization": "BatchNorm"},
        {"tp_size": 3},
    ],
    ids=str,
)
def test_bad_and_unimplemented_arguments_are_named(options):
    with pytest.raises((NotImplementedError, ValueError), match=next(iter(options))):
        build("cpu", **options)


def test_bad_calls():
    block, x = build("cpu")
    for bad, message in (x[..., :8], "inp has shape"), (x.float(), "inp has dtype"), (None, "inp is a NoneType"):
        with pytest.raises((TypeError, ValueError), match=message):
            block(bad)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(block(x).sum(), x, create_graph=True)
    for place, message in ("formula", "inp is on cpu"), ("emulator-sm75", "cpu is sm_75"):
        with installed(place), fp8_autocast(), pytest.raises(RuntimeError, match=f"FP8 needs.*{message}"):
            block(x)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_quantising_a_matrix(kernel_device, dtype):
    matrix = torch.randn(144, 272, device=kernel_device).bfloat16()
    largest = _magnitudes.largest_of_parts(matrix)
    by_rows, by_columns, scale, _ = _quantize.quantize(matrix, dtype, _quantize.Forms(True, True), "current", largest)[
        0
    ]
    close(scale, matrix.abs().max().float() / torch.finfo(dtype).max)
    assert torch.equal(by_rows.float().t(), by_columns.float())
    close(by_rows.float(), matrix.float() / scale, rtol=torch.finfo(dtype).eps * 0.501, atol=torch.finfo(dtype).tiny)


@pytest.mark.parametrize("has_row_scales", [True, False])
@pytest.mark.parametrize(("normalization", "dtype"), [("LayerNorm", torch.bfloat16), ("RMSNorm", torch.float32)])
def test_fp8_is_near_but_not_equal(fp8_device, normalization, dtype, has_row_scales, monkeypatch):
    monkeypatch.setattr(_precision, "has_row_scales", lambda arch: has_row_scales)
    block, x = build(fp8_device, 64, 96, 0.1, activation="swiglu", normalization=normalization, params_dtype=dtype)
    leaves, dy = [x, *block.parameters()], torch.randn_like(x)
    with fp8_autocast():
        outputs = block(x), written_out(block, x)[0]
    errors = relative_errors(*((y, *torch.autograd.grad(y, leaves, dy)) for y in outputs))
    assert 0.02 < errors[0] < 0.1 and max(errors) < 0.2
    with fp8_autocast(), pytest.raises(ValueError, match="inp's number of tokens is 24; FP8 needs a multiple of 16"):
        block(x[:3])
    with fp8_autocast(), pytest.raises(ValueError, match="hidden_size is 24"):
        (small := build(fp8_device, 24, params_dtype=dtype))[0](small[1])


def test_fp8_weights_are_reused_and_feed_main_grad(fp8_device):
    block, x = build(fp8_device, 64, 96, 0.1, params_dtype=torch.bfloat16, fuse_wgrad_accumulation=True)
    wanted = torch.autograd.grad(written_out(block, x)[0].sum(), block.fc1_weight)[0]
    for weight in (block.fc1_weight, block.fc2_weight):
        weight.main_grad = torch.full_like(weight, torch.nan, dtype=torch.float32)
    with fp8_autocast():
        (first := block(x, True)).sum().backward()
        block.fc1_weight.data *= 2
        (second := block(x, False)).sum().backward()
        assert torch.equal(first, second) and relative_errors([block.fc1_weight.main_grad / 2], [wanted])[0] < 0.2
        with torch.no_grad():
            assert not torch.equal(block(x, True), first) and torch.equal(block(x[:1, :3]), block(x[:1, :3], True))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_fp8_hides_no_value_that_is_not_finite(fp8_device, poison):
    block, x = build(fp8_device, 64, 96, 0.1, params_dtype=torch.bfloat16)
    bad, dy = x.detach().clone(), torch.ones_like(x)
    bad[1, 2, 3] = dy[1, 2, 3] = poison
    with fp8_autocast():
        clean, found = block(x), block(bad)
    assert found[1, 2].isnan().all() and (found.isnan() | (found == clean)).all()
    assert not any(each.isfinite().all() for each in torch.autograd.grad(clean, [x, *block.parameters()], dy))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_recomputes_in_the_precision_of_its_forward(fp8_device, use_reentrant):
    (first, x), (second, _) = (build(fp8_device, 64, 96, 0.1, params_dtype=torch.bfloat16) for _ in range(2))

    def inner(x):
        x = second(x)
        with fp8_autocast():
            return first(x)

    def gradients(wrap):
        with fp8_autocast():
            y = wrap(first, x)
        y = wrap(inner, wrap(first, y))
        leaves = [x, *first.parameters(), *second.parameters()]
        for leaf in leaves:
            leaf.grad = None
        with fp8_autocast():
            y.sum().backward()
        return [leaf.grad for leaf in leaves]

    close(gradients(functools.partial(checkpoint, use_reentrant=use_reentrant)), gradients(lambda f, x: f(x)))


def test_a_trace_in_fp8_replays(fp8_device):
    block, x = build(fp8_device, 64, 96, 0.1, params_dtype=torch.bfloat16)
    with fp8_autocast():
        traced = make_fx(block)(x)
        with torch.set_grad_enabled(torch.__version__ < "2.16"):  # which records `detach` as an alias
            close(traced(2 - x), block(2 - x))
