"""Transformer Engine's norms, LayerNormLinear, the FP8 recipes, and both blocks under torch.compile."""

import copy
import functools
import io
import itertools
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close as close
from torch.utils.checkpoint import checkpoint

import cupy_rmsnorm.torch as ours
from cupy_rmsnorm._spec.options import Options
from cupy_rmsnorm.torch import te
from cupy_rmsnorm.torch._dispatch import kernels
from cupy_rmsnorm.torch._dispatch.activation import Activation
from cupy_rmsnorm.torch._dispatch.request import Request
from cupy_rmsnorm.torch._mlp._fp8_activation import quantized_backward
from cupy_rmsnorm.torch._mlp._quantize import Forms, quantize

from ...support.backends import installed
from ...support.blocks import both, build, relative_errors, written_out
from ...support.te import BF16, E4M3, RECIPES, linear, step
from ...support.torch_operations import results


@pytest.mark.parametrize("kind", [te.RMSNorm, te.LayerNorm])
def test_the_norms(device, kind):
    norm = kind(8, 1e-3, True, torch.float32, True, device=device)
    assert norm.zero_centered_gamma and not norm.weight.any()
    state = {name: torch.randn(8) for name in ("weight", "bias")[: 1 + (kind is te.LayerNorm)]}
    norm.load_state_dict(state | {"_extra_state": torch.empty(0, dtype=torch.uint8)})
    norm, x = pickle.loads(pickle.dumps(norm)), torch.randn(3, 8, device=device, dtype=BF16)
    formula = functools.partial(F.layer_norm, bias=norm.bias) if kind is te.LayerNorm else F.rms_norm
    close(norm(x), formula(x.float(), (8,), 1 + norm.weight, eps=1e-3))
    assert all(parameter.sequence_parallel for parameter in norm.parameters())
    with torch.autocast(device, BF16):
        assert norm(x.float()).dtype == BF16
    assert kind(hidden_size=8, device="meta", dtype=BF16).weight.dtype == BF16
    with pytest.raises(TypeError, match="normalized_shape"):
        kind(8, hidden_size=8)


def test_megatrons_norm_follows_its_config():
    flags = (
        "sequence_parallel",
        "layernorm_zero_centered_gamma",
        "memory_efficient_layer_norm",
        "use_cpu_initialization",
    )
    config = types.SimpleNamespace(**dict.fromkeys(flags, True), normalization="RMSNorm", params_dtype=BF16)
    norm = ours.megatron.Norm(config=config, hidden_size=8, eps=0.5)
    assert (type(norm), norm.eps, norm.weight.dtype) == (te.RMSNorm, 0.5, BF16)
    assert norm.weight.sequence_parallel and norm.zero_centered_gamma and norm.memory_efficient
    assert norm.weight.is_rmsnorm_weight and copy.deepcopy(norm).weight.is_rmsnorm_weight
    config.normalization = "LayerNorm"
    assert not hasattr(ours.megatron.Norm(config, 8).weight, "is_rmsnorm_weight")
    config.normalization = "L2Norm"
    with pytest.raises(ValueError, match="normalization is 'L2Norm'"):
        ours.megatron.Norm(config, 8)


@pytest.mark.parametrize("place", ["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_resetting_gives_meta_parameters_memory_on_the_gpu(place, monkeypatch):
    asked, to_empty = [], torch.nn.Module.to_empty

    def recorded(module, device, recurse):
        asked.append(device)
        return to_empty(module, device=device if place == "gpu" else "cpu", recurse=recurse)

    monkeypatch.setattr(torch.nn.Module, "to_empty", recorded)
    with te.quantized_model_init():
        quantized = te.LayerNormLinear(8, 16, device="meta")
    for module in te.RMSNorm(8, device="meta"), te.LayerNormMLP(8, 16, device="meta"), quantized:
        module.reset_parameters(defer_init=True)
        assert all(each.is_meta for each in module.parameters())
        module.reset_parameters()
        assert next(module.parameters()).eq(1).all() and all(each.isfinite().all() for each in module.parameters())
    assert asked == ["cuda"] * 3 and 0.01 < quantized.weight.std() < 0.04 and quantized.weight.tensor_model_parallel


def test_an_unsplit_bias_is_not_marked_as_split():
    assert not hasattr(linear("cpu")[0].bias, "tensor_model_parallel")
    assert linear("cpu", parallel_mode="column")[0].bias.tensor_model_parallel


def test_what_can_be_asked_of_recipes_and_of_the_gpu():
    questions = "delayed float8_current_scaling float8_per_tensor_scaling float8_block_scaling mxfp8 nvfp4 custom"
    recipes = te.DelayedScaling(), te.get_default_recipe(), te.Float8BlockScaling(), te.MXFP8BlockScaling()
    found = [[number for number, name in enumerate(questions.split()) if getattr(each, name)()] for each in recipes]
    assert found == [[0, 2], [1, 2], [3], [4]]
    assert (te.Format.HYBRID.value.max_fwd, te.Format.HYBRID.value.max_bwd) == (448, 57344)
    assert te.Float8CurrentScaling(fp8_gemm_fprop=te.MMParams(use_split_accumulator=True)).scaling().is_fast[0] is False
    is_there = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    assert te.is_fp8_available() is is_there and bool(te.is_fp8_available(return_reason=True)[1]) is not is_there


def test_activation_params_may_be_a_tuple():
    for given in (2.0, 1.5), (("alpha", 1.5), ("limit", 2.0)):
        block = te.LayerNormMLP(8, 8, activation="clamped_swiglu", activation_params=given, device="cpu")
        assert block.activation_params == {"limit": 2.0, "alpha": 1.5}


def test_the_names_can_be_found():
    assert {"LayerNormMLP", "fp8_autocast", "te", "megatron"} <= set(dir(ours))
    assert te.LayerNormMLP is ours.LayerNormMLP and te.fp8_autocast is ours.fp8_autocast
    assert all(len(getattr(te, name).__doc__) > 40 for name in te.__all__)


def linear_written_out(block, x):
    normalised = F.layer_norm(x, x.shape[-1:], block.layer_norm_weight, block.layer_norm_bias, block.eps)
    weight, bias = ([getattr(block, name) for name in names] for names in (block.weight_names, block.bias_names))
    return F.linear(normalised, torch.cat(weight), torch.cat(bias) if block.use_bias else None), normalised


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({}, "weight bias"),
        ({"bias": False, "parameters_split": ("q_", "k", "v")}, "q_weight k_weight v_weight"),
        ({"parameters_split": {"q": 32, "kv": 16}}, "q_weight kv_weight q_bias kv_bias"),
        ({"parameters_split": {"q": 32, "kv": 16}, "delay_wgrad_compute": True}, "q_weight kv_weight q_bias kv_bias"),
    ],
    ids=["whole", "even", "uneven", "delayed"],
)
@pytest.mark.parametrize("returns", [False, True])
def test_layer_norm_linear(device, options, keys, returns):
    block, x = linear(device, return_bias=returns, return_layernorm_output=True, **options)
    assert list(block.state_dict()) == ["layer_norm_weight", "layer_norm_bias", *keys.split()]
    block = pickle.loads(pickle.dumps(block))
    output, *bias, normalised = block(x)
    found = output + bias[0] if returns and block.use_bias else output, normalised
    wanted, leaves = linear_written_out(block, x), [x, *block.parameters()]
    close(found, wanted)
    sum(each.sin().sum() for each in found).backward()
    block.backward_dw()
    close([leaf.grad for leaf in leaves], torch.autograd.grad(sum(each.sin().sum() for each in wanted), leaves))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: linear("cpu", parallel_mode="row"), "parallel_mode"),
        (lambda: linear("cpu", parameters_split={"q": 5}), "add up to out_features"),
        (lambda: linear("cpu", parameters_split="qk"), "parameters_split"),
        (lambda: linear("cpu", parameters_split=["q", "k"], fuse_wgrad_accumulation=True), "must be whole"),
        (lambda: linear("cpu", symmetric_ar_type="multimem_all_reduce"), "symmetric_ar_type"),
        (lambda: (made := linear("cpu"))[0](made[1], None, True), "fp8_output"),
        (lambda: te.autocast(recipe=type("NVFP4BlockScaling", (), {})()), "recipe is a NVFP4BlockScaling"),
        (lambda: te.MXFP8BlockScaling(enable_2d_quantization=True), "enable_2d_quantization"),
        (lambda: te.DelayedScaling(fp8_format=te.Format.E5M2), "fp8_format"),
        (lambda: te.DelayedScaling(amax_compute_algo="mean"), "amax_compute_algo"),
        (lambda: te.Float8BlockScaling(w_block_scaling_dim=1), "w_block_scaling_dim"),
    ],
)
def test_refusals_name_their_cause(make, message):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        make()


def test_checkpoint_saves_only_the_input(device):
    (block, x), saved = build(device, activation="swiglu", checkpoint=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        block(x)
    assert [t.shape for t in saved if not isinstance(t, torch.nn.Parameter)] == [x.shape]
    close(*both(block, x))


@pytest.mark.parametrize("how", ["strips", "squares"])
def test_block_scales(kernel_device, how):
    matrix = (torch.randn(256, 384) * torch.randn(256, 1).exp() * torch.randn(384).exp()).to(kernel_device, BF16)
    found = quantize(matrix, E4M3, Forms(True, True), how, None, True)[0]
    for data, scale, whole in (found.by_rows, found.scale, matrix), (found.by_columns, found.column_scale, matrix.t()):
        height = 128 if how == "squares" else 1
        largest = whole.float().abs().reshape(-1, height, whole.shape[1] // 128, 128).amax((1, 3))
        close(scale, (largest / 448).log2().ceil().exp2())
        spread = scale.repeat_interleave(height, 0).repeat_interleave(128, 1)
        assert torch.equal(data.float(), (whole / spread).to(E4M3).float())


@pytest.mark.parametrize(
    ("name", "dtype", "fp8", "rows", "wants"),
    [
        ("swiglu", BF16, torch.float8_e5m2, 200, [True, True, True]),
        ("clamped_swiglu", torch.float32, E4M3, 72, [False, True, True]),
        ("gelu", torch.float16, torch.float8_e5m2, 136, [True, False, False]),
        ("glu", BF16, E4M3, 67, [False, False, True]),
        ("swiglu", BF16, torch.float8_e5m2, 0, [True, True, True]),
    ],
)
def test_an_activations_backward_in_fp8_has_the_bits_of_two_passes(kernel_device, name, dtype, fp8, rows, wants):
    activation, scales = Activation.named(name, None), [torch.tensor(s, device=kernel_device) for s in (0.003, 0.07)]
    hidden = 4 * torch.randn(rows, 144 * (1 + activation.gated), device=kernel_device, dtype=dtype)
    doutput = torch.randn(144, rows, device=kernel_device, dtype=dtype).t()
    hidden[3:4, 5], hidden[4:5, -1], doutput[60:61, 130] = torch.inf, torch.nan, -torch.inf
    output, gradient = activation.backward([hidden], doutput)
    wanted, magnitudes = quantize(gradient, fp8, Forms(True, wants[0]), "delayed", scales[0])
    wanted_output = quantize(output, E4M3, Forms(False, wants[1]), "delayed", scales[1])[0].by_columns

    *forms, sums, found_magnitudes = quantized_backward(activation, hidden, doutput, scales, fp8, wants)
    for found, form in zip(forms, (wanted.by_rows, wanted.by_columns, wanted_output), strict=True):
        close(found.float(), found[:0].float() if form is None else form.float(), rtol=0, atol=0, equal_nan=True)
    assert max(found_magnitudes.tolist(), default=0) == magnitudes.max()
    close(sums.sum(0), gradient.float()[: rows * wants[2]].sum(0), rtol=1e-5, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    "place", ["formula", "emulator", "emulator-staged", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_the_norm_gives_its_amax_beside_a_given_scale(place):
    x = torch.randn(5, 1160, device="cuda" if place == "gpu" else "cpu")
    x[1], scale = 0, x.new_tensor(0.25)
    with installed(place):
        found = kernels.compute(Request(Options(eps=1e-6, fp8="e4m3"), {"x": x, "scale": scale}, ("y", "amax")))
    wanted = F.rms_norm(x, (1160,), eps=1e-6)
    close(found["amax"], wanted.abs().amax(-1, keepdim=True))
    close(found["y"].float() * scale, wanted, rtol=0.0625, atol=1e-3)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: type(recipe).__name__)
def test_each_recipe_is_near_and_hides_no_infinity(fp8_device, recipe):
    mlp = build(fp8_device, 128, 512, 0.05, activation="swiglu", params_dtype=BF16)[0]
    x = torch.randn(128, 128, device=fp8_device, dtype=BF16, requires_grad=True)
    for block, formula in (
        (mlp, written_out),
        (linear(fp8_device, (128, 256), params_dtype=BF16)[0], linear_written_out),
    ):
        step(block, x, recipe)
        errors = relative_errors(step(block, x, recipe), step(block, x, recipe, lambda *a, f=formula: f(*a)[0]))
        assert 0.002 < errors[0] < 0.1 and max(errors) < 0.2
        with torch.no_grad(), te.autocast(recipe=recipe):
            assert relative_errors([block(x[:7])], [formula(block, x[:7])[0]])[0] < 0.1
            next(parameter for parameter in block.parameters() if parameter.ndim == 2)[3, 5] = torch.inf
            assert not block(x).isfinite().all(-1).any()


def test_delayed_scaling_follows_its_history(fp8_device):
    block, x = build(fp8_device, 64, 96, 0.1, params_dtype=BF16)
    weight, largest = block.fc1_weight.detach().clone(), block.fc1_weight.abs().max().item()

    def factors(recipe, gains):
        for gain in gains:
            block.fc1_weight.data = weight * gain
            step(block, x, recipe)
            yield block.state_dict()["fp8_scale"][1].item() * largest / 448

    assert "fp8_scale" not in block.state_dict()
    found = [*factors(te.DelayedScaling(1, amax_history_len=2), (4, 1, 1, 1))]
    assert found == pytest.approx([largest / 448, 1 / 8, 1 / 8, 1 / 2])
    found = [*factors(te.DelayedScaling(amax_history_len=3, amax_compute_algo="most_recent"), (2, 1, 1))]
    assert found == pytest.approx([1, 1 / 2, 1])
    normalised = written_out(block, x)[1]
    activated = F.gelu(F.linear(normalised, block.fc1_weight, block.fc1_bias), approximate="tanh")
    amaxes = block.state_dict()["fp8_amax_history"][0]
    close(amaxes[[0, 2]], torch.stack([normalised.abs().max(), activated.abs().max()]).float(), rtol=0.05, atol=0)
    assert amaxes[5] == torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x).abs().max()


@pytest.mark.parametrize("frozen", ["fc1_weight", "fc2_weight", "fc1_bias"])
def test_freezing_a_parameter_changes_no_other_gradient_with_delayed_scaling(fp8_device, frozen):
    block, x = build(fp8_device, 64, 96, 0.1, activation="swiglu", params_dtype=BF16)
    other, names = copy.deepcopy(block), ["y", "x", *dict(block.named_parameters())]
    getattr(other, frozen).requires_grad_(False)
    for _ in range(2):
        wanted, found = (step(each, x, te.DelayedScaling()) for each in (block, other))
        close(found, [each for name, each in zip(names, wanted, strict=True) if name != frozen], rtol=0, atol=0)


def test_delayed_scaling_resumes_to_the_same_bits(fp8_device):
    (block, x), recipe = build(fp8_device, 64, 96, 0.1, params_dtype=BF16), te.DelayedScaling(amax_history_len=4)
    without_state = copy.deepcopy(block.state_dict())
    for _ in range(2):
        step(block, x.detach().pow(3).requires_grad_(), recipe)
    torch.save(block.state_dict(), file := io.BytesIO())
    resumed, restarted = (build(fp8_device, 64, 96, params_dtype=BF16)[0] for _ in range(2))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    restarted.load_state_dict(without_state)
    pickled, wanted = pickle.loads(pickle.dumps(block)), step(block, x, recipe)
    close([step(resumed, x, recipe), step(pickled, x, recipe)], [wanted] * 2, rtol=0, atol=0)
    assert not torch.equal(step(restarted, x, recipe)[0], wanted[0])


@pytest.mark.parametrize("kind", ["mlp", "linear"])
@pytest.mark.parametrize("start", ["fresh", "loaded without a history", "after steps of zeros"])
def test_delayed_scaling_takes_its_first_scales_from_the_values(fp8_device, start, kind):
    """With scales of 1, activations near 1000 would saturate, and gradients near 1e-8 would vanish: an error of 1."""
    block, x = (
        build(fp8_device, 64, 96, 0.1, params_dtype=BF16) if kind == "mlp" else linear(fp8_device, params_dtype=BF16)
    )
    recipe, formula = te.DelayedScaling(amax_history_len=4), written_out if kind == "mlp" else linear_written_out
    with torch.no_grad():
        block.layer_norm_weight *= 1000
    if start == "loaded without a history":
        for _ in range(4):
            step(block, x, recipe)
        block.load_state_dict(block.state_dict() | {"fp8_amax_history": torch.zeros(4, 6), "fp8_scale": torch.ones(6)})
    elif start == "after steps of zeros":
        for _ in range(4):
            step(block, x, recipe, lambda block, x: block(x) * 0)
    wanted = step(block, x, None, lambda *given: formula(*given)[0] * 1e-8)

    def error(recipe):
        return max(relative_errors(step(block, x, recipe, lambda block, x: block(x) * 1e-8), wanted))

    assert max(error(recipe) for _ in range(4)) < 0.3
    assert not block._amaxes._without_history & {"fc1_input", "fc1_weight", "fc1_gradient"}, "it would stay slow"


@pytest.mark.parametrize("way", ["own", *itertools.product(("outside", "inside"), (False, True))], ids=str)
def test_a_recomputation_has_its_forwards_scales_and_takes_no_step(fp8_device, way):
    """Three microbatches, each with other scales, are all begun before the first goes backward."""
    (plain, x), recipe = build(fp8_device, 64, 96, 0.1, params_dtype=BF16), te.DelayedScaling(amax_history_len=8)
    again = copy.deepcopy(plain)
    again.checkpoint = way == "own"

    def train(block, is_checkpointed):
        outputs, context = [], te.autocast(recipe=recipe)
        for gain in (2, 4, 8):
            if not is_checkpointed:
                outputs.append(context(block)(gain * x))
            elif way[0] == "inside":
                outputs.append(checkpoint(context(block), gain * x, use_reentrant=way[1]))
            else:
                outputs.append(context(checkpoint)(block, gain * x, use_reentrant=way[1]))
            with torch.no_grad(), context:  # it moves the scales on
                block.fc1_bias.data *= gain
                block(x)
                block.fc1_bias.data /= gain
        for y in outputs:
            y.sum().backward()
        return [parameter.grad for parameter in block.parameters()], block.state_dict()

    close(train(again, way != "own"), train(plain, False), rtol=0, atol=0)


def test_weights_that_are_kept_in_fp8(fp8_device):
    whole, x = build(fp8_device, 128, 128, 0.1, params_dtype=BF16)
    with te.fp8_model_init():
        block = te.LayerNormMLP(128, 128, params_dtype=BF16, device=fp8_device)
    assert block.state_dict()["fc1_weight"].float().std().item() == pytest.approx(0.023, rel=0.05)
    block.load_state_dict(whole.state_dict())
    assert block.fc1_weight.parts()[0].nbytes * 2 == whole.fc1_weight.nbytes
    state = block.state_dict()
    assert 0.01 < relative_errors([state["fc2_weight"]], [whole.fc2_weight])[0] < 0.04
    for each in (block, whole):
        each.load_state_dict(state)
        each.fc1_weight.requires_grad_(False), each.fc2_weight.requires_grad_(False)
    close(block.state_dict(), state, rtol=0, atol=0)
    close(*(results(each, [x]) for each in (block, whole)), rtol=0, atol=0)
    for recipe in (None, te.DelayedScaling(), *[te.Float8BlockScaling()] * (torch.__version__ >= "2.9")):
        assert max(relative_errors(step(block, x, recipe), step(whole, x, recipe, lambda *a: written_out(*a)[0]))) < 0.2
    close(block.float()(x.float()), whole.float()(x.float()))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("kind", ["mlp", "linear"])
def test_the_blocks_compile_and_export(fp8_device, kind, fp8):
    options = {"params_dtype": BF16, "return_layernorm_output": True, "return_bias": fp8}
    if kind == "mlp":
        activation = {"activation": "clamped_swiglu", "activation_params": {"limit": 2.0}}
        block, x = build(fp8_device, 32, 48, 0.1, **activation, **options, checkpoint=fp8)
    else:
        block, x = linear(fp8_device, parameters_split=("a", "b", "c"), **options)

    def both_ways(module, x):
        with te.autocast(fp8):
            outputs = module(x)
        return outputs, torch.autograd.grad(outputs, [x, *module.parameters()], [y.detach().cos() for y in outputs])

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    with te.autocast(not fp8):  # a graph for the other precision must not serve
        compiled(x)
    for each in (x, x[:2].detach().requires_grad_()):
        close(both_ways(compiled, each), both_ways(block, each), rtol=0, atol=0)
    with te.autocast(fp8):
        torch.export.save(torch.export.export(block, (x,)), file := io.BytesIO())
    exported = torch.export.load(io.BytesIO(file.getvalue())).module()
    close(both_ways(exported, x)[0], both_ways(block, x)[0], rtol=0, atol=0)
    close(both_ways(exported, x)[1][0], both_ways(block, x)[1][0], rtol=0, atol=0)

    def entering(x):
        with te.fp8_autocast(fp8):
            return block(x)

    close(torch.compile(entering, fullgraph=True, backend="aot_eager")(x), entering(x), rtol=0, atol=0)


@pytest.mark.parametrize("recipe", [te.Float8CurrentScaling, te.DelayedScaling])
@pytest.mark.parametrize("way", [*itertools.product(("outside", "inside"), (False, True))], ids=str)
def test_an_eager_checkpoint_recomputes_a_compiled_block_in_fp8(fp8_device, recipe, way):
    (plain, x), (where, is_reentrant) = build(fp8_device, 64, 96, 0.1, params_dtype=BF16), way
    again, contexts = copy.deepcopy(plain), [te.autocast(recipe=recipe()), te.autocast(False)]
    torch.compiler.reset()
    compiled, saving = torch.compile(again, backend="aot_eager"), functools.partial(checkpoint, use_reentrant=way[1])

    def train(block, call):
        for y in [call(context) for context in contexts]:
            y.sum().backward()
        return [parameter.grad for parameter in block.parameters()]

    def checkpointed(context):
        return saving(context(compiled.forward), x) if where == "inside" else context(saving)(compiled, x)

    if (recipe, where, is_reentrant) == (te.Float8CurrentScaling, "outside", True):
        with pytest.raises(RuntimeError, match="enter the FP8 context inside the checkpoint"):
            train(again, checkpointed)
    else:
        close(train(again, checkpointed), train(plain, lambda context: context(plain)(x)), rtol=0, atol=0)


def test_a_compiled_recomputation_on_new_weight_tensors(fp8_device):
    """FSDP1 makes them anew for backward."""
    block, x = build(fp8_device, 64, 96, 0.1, params_dtype=BF16)
    torch.compiler.reset()
    compiled, wanted = torch.compile(block, backend="aot_eager"), step(block, x, None)[1]

    def renewed(_, x):
        y = checkpoint(compiled, x, use_reentrant=False)
        block.layer_norm_weight = copy.deepcopy(block.layer_norm_weight)
        return y

    close(step(block, x, None, renewed)[1], wanted, rtol=0, atol=0)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_that_is_compiled_with_the_block(fp8_device, is_reentrant):
    block, x = build(fp8_device, 64, 96, 0.1, params_dtype=BF16)
    torch.compiler.reset()

    def twice(block, x):
        return block(checkpoint(block, block(x), use_reentrant=is_reentrant))

    compiled = torch.compile(twice, backend="aot_eager", fullgraph=True)
    compiled(block, x)  # without FP8, so that the operator has run in two ways
    close(step(block, x, None, compiled)[:2], step(block, x, None, twice)[:2], rtol=0, atol=0)


def test_delayed_scaling_breaks_the_graph_and_keeps_its_results(fp8_device):
    (block, x), recipe = build(fp8_device, 64, 96, 0.1, params_dtype=BF16), te.DelayedScaling()
    compiled = torch.compile(copy.deepcopy(block), backend="aot_eager")
    for _ in range(2):
        close(step(compiled, x, recipe), step(block, x, recipe), rtol=0, atol=0)
    if torch.__version__ >= "2.7":  # the trained block still exports
        close(torch.export.export(block, (x,)).module()(x), block(x), rtol=0, atol=0)
