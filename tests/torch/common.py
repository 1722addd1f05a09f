"""Each operation as we offer it, and as plain torch writes it."""

import torch
import torch.nn.functional as F

import cupy_rmsnorm.torch as ours

EPS = 1e-6


def _rms(x, weight, bias):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS) * weight + bias


def fused(operation, **options):
    """A function of x, another tensor of its shape, a weight and a bias."""

    def run(x, other, weight, bias):
        shape = x.shape[-1:]
        if operation == "layer":
            return ours.layer_norm(x, shape, weight, bias, EPS, **options)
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
    "layer": lambda x, other, weight, bias: _rms(x - x.mean(-1, keepdim=True), weight, bias),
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
