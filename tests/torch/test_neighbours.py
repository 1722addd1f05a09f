"""The fused neighbours against the models' own eager code; and `axis`, `out` and a module's residual."""

import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours

from ..support.torch_operations import EPS, HAS_TORCHSCRIPT, WRITTEN_OUT, fused, inputs, results, rotated

BF16, STEPWISE = torch.bfloat16, {"stepwise": True}
BATCH, TOKENS, HEADS, DIM = 2, 9, 3, 64


def neighbours(x):
    """Each pair (a, b) of them as (-b, a)."""
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def qwen3(randn, dim=DIM, table_dtype=BF16, weight_dtype=BF16, **norm):
    norm = norm or {"rounding": "before_weight"}
    q, weight = randn(BATCH, TOKENS, HEADS, DIM), randn(DIM, dtype=weight_dtype)
    cos, sin = randn(2, BATCH, TOKENS, dim, dtype=table_dtype)
    found = ours.rotary_rms_norm(q, cos[:, :, None], sin[:, :, None], DIM, weight, **norm, **STEPWISE)
    return found.transpose(1, 2), rotated(
        ours.rms_norm(q, DIM, weight, **norm).transpose(1, 2), cos[:, None], sin[:, None]
    )


def olmo2(randn):
    q, weight, (cos, sin) = (
        randn(BATCH, TOKENS, HEADS, DIM),
        randn(HEADS, DIM),
        randn(2, TOKENS, 1, DIM, dtype=torch.float32),
    )
    norm = ours.rms_norm(q.flatten(2), HEADS * DIM, weight.flatten()).view_as(q)
    return ours.rotary_rms_norm(q, cos, sin, (HEADS, DIM), weight, **STEPWISE), rotated(norm, cos, sin).to(BF16)


def flux_attention(randn):
    (text, image), weights = randn(BATCH, TOKENS, HEADS, DIM).split([4, 5], 1), randn(2, DIM)
    cos, sin = randn(2, TOKENS, 1, DIM, dtype=torch.float32)
    joint = torch.cat([ours.rms_norm(text, DIM, weights[0]), ours.rms_norm(image, DIM, weights[1])], 1)
    found = torch.empty_like(joint)
    for part, weight, at in (text, weights[0], slice(4)), (image, weights[1], slice(4, None)):
        ours.rotary_rms_norm(part, cos[at], sin[at], DIM, weight, interleaved=True, out=found[:, at], **STEPWISE)
    return found, (joint.float() * cos + neighbours(joint).float() * sin).to(BF16)


def wan_attention(randn):
    q, weight, tables = (
        randn(BATCH, TOKENS, HEADS, DIM),
        randn(HEADS, DIM),
        randn(2, 1, TOKENS, 1, DIM, dtype=torch.float32),
    )
    norm, cos, sin = ours.rms_norm(q, (HEADS, DIM), weight), tables[0, ..., ::2], tables[1, ..., 1::2]
    wanted, a, b = torch.empty_like(norm), norm[..., ::2], norm[..., 1::2]
    wanted[..., ::2], wanted[..., 1::2] = a * cos - b * sin, a * sin + b * cos
    return ours.rotary_rms_norm(q, cos, sin, (HEADS, DIM), weight, interleaved=True, rotary_dim=DIM, **STEPWISE), wanted


def qwen_image(randn):
    q, weight = randn(BATCH, TOKENS, HEADS, DIM), randn(DIM)
    turns = torch.view_as_complex(randn(TOKENS, 1, DIM // 2, 2, dtype=torch.float32))
    pairs = torch.view_as_complex(ours.rms_norm(q, DIM, weight).float().unflatten(-1, (-1, 2)))
    found = ours.rotary_rms_norm(q, turns.real, turns.imag, DIM, weight, interleaved=True, rotary_dim=DIM, **STEPWISE)
    return found, torch.view_as_real(pairs * turns).flatten(-2).to(BF16)


def flux_block(randn):
    (x, residual), (gate, scale, shift) = randn(2, BATCH, TOKENS, 192), randn(BATCH, 1, 3 * 192).chunk(3, -1)
    options, total = {"eps": EPS, "centered": True, **STEPWISE}, residual + gate * x
    wanted = ours.layer_norm(total, 192, eps=EPS) * (1 + scale) + shift
    found = ours.add_modulated_norm(x, residual, scale, shift, 192, x_scale=gate, **options)
    return torch.stack([*found, ours.modulated_norm(total, scale, shift, 192, **options)]), torch.stack(
        [wanted, total, wanted]
    )


def wan_block(randn, tokens):
    (x, residual), (gate, scale, shift) = (
        randn(2, BATCH, TOKENS, 192),
        randn(3, BATCH, tokens, 192, dtype=torch.float32),
    )
    options, total = {"eps": EPS, "centered": True}, (residual.float() + x * gate).to(BF16)
    wanted = (ours.layer_norm(total.float(), 192, eps=EPS) * (1 + scale) + shift).to(BF16)
    widened = ours.modulated_norm(total.float(), scale, shift, 192, out_dtype=BF16, **options, **STEPWISE)
    found = ours.add_modulated_norm(x, residual, scale, shift, 192, x_scale=gate, **options)
    return torch.stack([*found, widened]), torch.stack([wanted, total, wanted])


IN_16_BITS = {
    "Qwen3": qwen3,
    "Gemma3": lambda randn: qwen3(randn, weight_offset=1.0),
    "Qwen3-Next and GLM-4-MoE": lambda randn: qwen3(randn, DIM // 4, weight_offset=1.0),
    "Flux's and Qwen-Image's blocks": flux_block,
}
IN_FLOAT32 = {
    "Qwen3 under autocast": lambda randn: qwen3(
        randn, DIM, *[torch.float32] * 2, rounding="before_weight", out_dtype=torch.float32
    ),
    "OLMo 2": olmo2,
    "Flux": flux_attention,
    "Wan": wan_attention,
    "Qwen-Image and Z-Image": qwen_image,
    "Wan's block": lambda randn: wan_block(randn, 1),
    "Wan's block, for each token": lambda randn: wan_block(randn, TOKENS),
}


@pytest.mark.parametrize("model", IN_16_BITS | IN_FLOAT32)
def test_stepwise_has_the_bits_of_the_models_own_code(device, model):
    found, wanted = (IN_16_BITS | IN_FLOAT32)[model](
        lambda *shape, dtype=BF16: torch.randn(shape, dtype=dtype, device=device)
    )
    close(found, wanted, rtol=torch.finfo(wanted.dtype).eps, atol=1e-6)
    assert (found != wanted).float().mean() <= (0 if model in IN_16_BITS else 0.001)


def test_a_table_that_needs_a_gradient_is_refused(device):
    x, table = inputs(device)[:2]
    plain = ours.rotary_rms_norm(x, table.detach(), table.detach(), 8)
    for function in (ours.rotary_rms_norm, torch.compile(ours.rotary_rms_norm, backend="aot_eager")):
        with pytest.raises(RuntimeError, match="sin needs a gradient"):
            function(x, table.detach(), table, 8)
    with pytest.raises(RuntimeError, match="cos needs a gradient"):
        torch.func.jvp(lambda cos: ours.rotary_rms_norm(x, cos, table.detach(), 8), (table,), (table,))
    with torch.no_grad():
        close(ours.rotary_rms_norm(x, table, table, 8), plain)


def test_tables_under_vmap(device):
    x, cos, sin = inputs(device, (4, 3, 8))[0], *torch.randn(2, 4, 6, dtype=torch.float64, device=device)
    found = torch.func.vmap(lambda *each: ours.rotary_rms_norm(*each, 8, eps=EPS), (0, 0, None))(x, cos, sin[0])
    close(found, rotated(F.rms_norm(x, (8,), eps=EPS), cos[:, None], sin[0]))


@pytest.mark.parametrize("operation", ["rotary", "modulated", "silu"])
def test_memory_efficient_is_refused(device, operation):
    with pytest.raises(ValueError, match="memory_efficient is True, but with (cos|scale|post_activation)"):  # noqa: RUF043
        fused(operation, memory_efficient=True)(*inputs(device))


def test_only_the_total_of_a_gated_residual_is_used(device):
    found = results(
        lambda x, r, g, s: ours.add_modulated_norm(x, r, s, None, 8, x_scale=g)[1], tensors := inputs(device)
    )
    close(found, results(lambda x, r, g, s: r + g * x, tensors))


@pytest.mark.parametrize(("axis", "dims"), [(1, 1), (-3, 2)])
def test_axis(device, axis, dims):
    x, other = inputs(device, (2, 8, 3, 5))[:2]
    shape, moved, last = x.shape[1 : 1 + dims], tuple(range(1, 1 + dims)), tuple(range(-dims, 0))
    tensors = [x, *inputs(device, shape, parameter_axes=dims)[2:]]

    def channels_first(x, weight, bias):
        return ours.layer_norm(x, shape, weight, bias, axis=axis, post_activation="silu")

    def written_out(x, weight, bias):
        return F.silu(F.layer_norm(x.movedim(moved, last), shape, weight, bias)).movedim(last, moved)

    compiled = torch.compile(channels_first, fullgraph=True, backend="aot_eager")
    for function in (channels_first, compiled):
        close(results(function, tensors), results(written_out, tensors))
    assert torch.autograd.gradcheck(channels_first, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(channels_first, tensors, fast_mode=True)
    by_sample = [
        torch.func.vmap(torch.func.grad(lambda *t, f=f: f(*t).sum(), 1), (0, None, None))
        for f in (channels_first, written_out)
    ]
    close(*(function(torch.stack([x, other]), *tensors[1:]) for function in by_sample))
    for wrong in (0, -1, 4):
        with pytest.raises(ValueError, match=f"sizes from axis {wrong} on"):
            ours.rms_norm(x, shape, axis=wrong)


def test_out(device):
    x, _, weight, _ = inputs(device)
    with pytest.raises(RuntimeError, match="out is given, but an argument needs a gradient"):
        ours.rms_norm(x, 8, weight, out=torch.empty_like(x))
    with torch.no_grad():
        wanted = F.rms_norm(x, (8,), weight, EPS)
        assert ours.rms_norm(x, 8, weight, EPS, out=x) is x
    close(x, wanted)


@pytest.mark.parametrize(("kind", "operation"), [(ours.RMSNorm, "add"), (ours.LayerNorm, "add_layer")])
def test_a_module_takes_a_residual_and_an_axis(device, kind, operation):
    x, residual, weight, bias = inputs(device, (2, 3, 8))
    module = kind(8, EPS, bias=True, axis=1, device=device, dtype=x.dtype)
    module.load_state_dict({"weight": weight, "bias": bias})
    y, total = module(x.mT, residual.mT)
    close((y + total.sin()).mT, WRITTEN_OUT[operation](x, residual, weight, bias))
    assert "axis=1" in repr(module)

    if HAS_TORCHSCRIPT:
        torch.jit.save(torch.jit.script(torch.nn.Sequential(module, torch.nn.Identity())), saved := io.BytesIO())
        close(torch.jit.load(io.BytesIO(saved.getvalue()))(total), y)
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module)))
    close(traced(total), y)
    with pytest.raises(TypeError, match="traced without one"):
        traced(x.mT, residual.mT)


def test_fp8_from_a_layer_norm(device):
    x, y = torch.randn(2, 5, 128, dtype=BF16, device=device)
    x[0] = 0
    bias = torch.full((128,), 7.0, dtype=BF16, device=device)
    data, scale, _ = ours.rms_norm_fp8(x, 128, bias=bias, eps=EPS, centered=True, power_of_two=True, normalized_out=y)
    assert torch.equal(y, ours.layer_norm(x, 128, None, bias, EPS))
    assert scale.log2().flatten().tolist() == [-6, -5, -5, -5, -5]
    assert torch.equal(data.float(), (y / scale).to(data.dtype).float())
