"""Building LayerNormMLP, and the same block in plain torch."""

import torch
import torch.nn.functional as F

from cupy_rmsnorm.torch import LayerNormMLP

from .torch_operations import results

CURVES = {
    ("gelu", "geglu"): lambda a: F.gelu(a, approximate="tanh"),
    ("qgelu", "qgeglu"): lambda a: a * torch.sigmoid(1.702 * a),
    ("relu", "reglu"): F.relu,
    ("srelu", "sreglu"): lambda a: F.relu(a) ** 2,
    ("silu", "swiglu"): F.silu,
    (None, "glu"): torch.sigmoid,
}


ACTIVATIONS = {plain: curve for (plain, _), curve in CURVES.items() if plain}


ACTIVATIONS |= {gated: lambda h, f=f: f(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1] for (_, gated), f in CURVES.items()}


def clamped_swiglu(hidden, limit=7.0, alpha=1.702):
    a, b = hidden.chunk(2, -1)
    return a.clamp(max=limit) * torch.sigmoid(alpha * a.clamp(max=limit)) * (b.clamp(-limit, limit) + 1)


def build(device, hidden=16, ffn=32, std=1.0, **options):
    block = LayerNormMLP(hidden, ffn, device=device, **{"params_dtype": torch.float64} | options)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=std if parameter.ndim == 2 else 1.0)
    return block, torch.randn(4, 8, hidden, device=device, dtype=block.fc1_weight.dtype, requires_grad=True)


def written_out(block, x):
    weight, shape = block.layer_norm_weight + block.zero_centered_gamma, x.shape[-1:]
    if block.normalization == "RMSNorm":
        normalised = F.rms_norm(x, shape, weight, block.eps)
    else:
        normalised = F.layer_norm(x, shape, weight, block.layer_norm_bias, block.eps)
    activation = ACTIVATIONS.get(block.activation) or (lambda h: clamped_swiglu(h, **block.activation_params or {}))
    return F.linear(
        activation(F.linear(normalised, block.fc1_weight, block.fc1_bias)), block.fc2_weight, block.fc2_bias
    ), normalised


def both(block, x, run=None):
    leaves = [x, *(parameter for parameter in block.parameters() if parameter.requires_grad)]
    return results(lambda x, *_: (run or block)(x), leaves), results(lambda x, *_: written_out(block, x)[0], leaves)


def relative_errors(found, wanted):
    return [((a.double() - b.double()).norm() / b.double().norm()).item() for a, b in zip(found, wanted, strict=True)]
