"""Each operation as we offer it, and as plain torch writes it."""

import pytest
import torch
import torch.nn.functional as F

import cupy_rmsnorm.torch as ours

EPS = 1e-6
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")


def _rms(x, weight, bias):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS) * weight + bias


NEIGHBOURS = ("rotary", "modulated", "add_modulated", "add_layer", "silu", "rotated_first")


def _layer(x, weight, bias):
    return _rms(x - x.mean(-1, keepdim=True), weight, bias)


def tables_for(x):
    """For six of its columns. No two entries are the same, so a pair does not share one."""
    angles = torch.arange(6, device=x.device, dtype=x.dtype)
    return (angles + 1).cos(), (2 * angles + 1).sin()


def rotated(x, cos, sin):
    a, b = x[..., : cos.shape[-1]].chunk(2, -1)
    return torch.cat([torch.cat([a, b], -1) * cos + torch.cat([-b, a], -1) * sin, x[..., cos.shape[-1] :]], -1)


def _gated_block(x, other, weight, bias):
    total = other + bias.cos() * x
    return _layer(total, 1, 0) * (1 + weight) + bias + total.sin()


def fused(operation, **options):
    """A function of x, another tensor of its shape, a weight and a bias."""

    def run(x, other, weight, bias):
        shape = x.shape[-1:]
        if operation == "layer":
            return ours.layer_norm(x, shape, weight, bias, EPS, **options)
        if operation == "silu":
            return ours.rms_norm(x, shape, weight, EPS, bias=bias, post_activation="silu", **options)
        if operation == "rotary":
            return ours.rotary_rms_norm(x, *tables_for(x), shape, weight, EPS, bias=bias, **options)
        if operation == "rotated_first":
            return ours.rotary_rms_norm(x, *tables_for(x), shape, weight, EPS, bias=bias, rotate_first=True, **options)
        if operation == "modulated":
            return ours.modulated_norm(x, other, other.cos(), shape, weight, EPS, bias=bias, **options)
        if operation == "add_modulated":
            y, total = ours.add_modulated_norm(
                x, other, weight, bias, shape, None, EPS, x_scale=bias.cos(), centered=True
            )
            return y + total.sin()
        if operation == "add_layer":
            y, total = ours.add_layer_norm(x, other, shape, weight, bias, EPS, **options)
            return y + total.sin()
        if operation == "add":
            y, total = ours.add_rms_norm(x, other, shape, weight, EPS, bias=bias, **options)
            return y + total.sin()
        if operation.startswith("gate"):
            first = operation == "gate_before"
            return ours.gated_rms_norm(x, other, shape, weight, EPS, bias=bias, gate_first=first, **options)
        return ours.rms_norm(x, shape, weight, EPS, bias=bias, **options)

    return run


WRITTEN_OUT = {
    "plain": lambda x, other, weight, bias: _rms(x, weight, bias),
    "add": lambda x, other, weight, bias: _rms(x + other, weight, bias) + (x + other).sin(),
    "gate_after": lambda x, other, weight, bias: _rms(x, weight, bias) * F.silu(other),
    "gate_before": lambda x, other, weight, bias: _rms(x * F.silu(other), weight, bias),
    "layer": lambda x, other, weight, bias: _layer(x, weight, bias),
    "silu": lambda x, other, weight, bias: F.silu(_rms(x, weight, bias)),
    "rotary": lambda x, other, weight, bias: rotated(_rms(x, weight, bias), *tables_for(x)),
    "rotated_first": lambda x, other, weight, bias: _rms(rotated(x, *tables_for(x)), weight, bias),
    "modulated": lambda x, other, weight, bias: _rms(x, weight, bias) * (1 + other) + other.cos(),
    "add_modulated": _gated_block,
    "add_layer": lambda x, other, weight, bias: _layer(x + other, weight, bias) + (x + other).sin(),
}


def example(device, dtype=torch.float32, weight_dtype=None):
    x = torch.tensor([1.0, 2, 3, 4], dtype=dtype, device=device, requires_grad=True)
    return x, torch.ones(4, dtype=weight_dtype or dtype, device=device, requires_grad=True)


def inputs(device, shape=(3, 8), dtype=torch.float64, parameter_axes=1):
    shapes = (shape, shape, shape[-parameter_axes:], shape[-parameter_axes:])
    x, other, weight, bias = (torch.randn(each, dtype=dtype, device=device) for each in shapes)
    return [tensor.requires_grad_() for tensor in (x, other, weight + weight.sign(), bias)]


def results(function, tensors):
    """The output and every gradient, for a fixed dy."""
    y = function(*tensors)
    dy = torch.arange(y.numel(), dtype=torch.float64, device=y.device).cos().view(y.shape).to(y.dtype)
    return y, *torch.autograd.grad(y, tensors, dy, allow_unused=True, materialize_grads=True)


def mx_values(matrix, tiles):
    """In float32, from the formula for where a scale lies."""
    rows, cols = matrix.shape
    r, c, across = torch.arange(rows)[:, None], torch.arange(cols) // 32, -(-cols // 128)
    assert tiles.is_contiguous() and tiles.numel() == -(-rows // 128) * across * 512
    places = (r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    return matrix.float() * torch.exp2(tiles.view(torch.uint8)[places].float() - 127)


def scaled_mm(a, b, a_scale, b_scale, bias=None, result_scale=None, out_dtype=None, use_fast_accum=False):
    """Stands in for cuBLAS on the CPU, and asks for the layouts that torch asks for on a GPU."""
    assert a.is_contiguous() and b.t().is_contiguous() and a.shape[1] % 16 == b.shape[1] % 16 == 0

    def scaled(matrix, scale):
        if scale.itemsize == 1:
            return mx_values(matrix, scale)
        rows, cols = matrix.shape
        if scale.ndim and (cols % 128 or scale.shape[1] != cols // 128 or use_fast_accum):
            assert scale.shape == (rows, 1) and scale.is_contiguous() and out_dtype == torch.bfloat16
        elif scale.ndim:
            assert len(a) % 4 == 0 and bias is None
            assert scale.t().is_contiguous() if len(scale) == rows else scale.is_contiguous() and cols % 512 == 0
            scale = scale.repeat_interleave(128, 1).repeat_interleave(rows // len(scale), 0)
        return matrix.float() * scale

    b_scale = b_scale.t() if b_scale.ndim else b_scale
    return (scaled(a, a_scale) @ scaled(b.t(), b_scale).t() + (0 if bias is None else bias)).to(out_dtype)
