"""What is timed: each workload's inputs, its formula in plain torch, and our call."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cupy_rmsnorm.torch as ours

EPS = 1e-6
MOST_ERROR = 0.02  # relative, from the formula's results
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
Function = Callable[..., Any]  # tensors in, a tensor or a tuple of them out


def xhat(x: Tensor) -> Tensor:
    wide = x.float()
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)


def formula(x: Tensor, weight: Tensor) -> Tensor:
    return (xhat(x) * weight.float()).to(x.dtype)


def llama(x: Tensor, weight: Tensor) -> Tensor:
    return weight * xhat(x).to(x.dtype)


def plain(x: Tensor, weight: Tensor) -> Tensor:
    return ours.rms_norm(x, x.shape[-1:], weight, EPS)


def before_weight(x: Tensor, weight: Tensor) -> Tensor:
    return ours.rms_norm(x, x.shape[-1:], weight, EPS, rounding="before_weight")


def _random(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


@dataclasses.dataclass(frozen=True)
class Workload:
    """Its functions take x, then the other inputs of x's shape, then the parameters."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype = BF16
    ours: Function = plain
    formula: Function = formula
    others: int = 0
    parameters: tuple[tuple[int, ...], ...] | None = None  # their shapes; by default one weight along the last axis
    weight_dtype: torch.dtype | None = None
    constants: int = 0  # how many of the last parameters have no gradient
    backward_passes: int | None = None  # over an array of x's size, where the inputs and outputs do not say
    # Turn dense random tensors into the layout under test.
    lay_out_inputs: Callable[[list[Tensor]], list[Tensor]] = list
    lay_out_gradient: Callable[[Tensor], Tensor] = Tensor.contiguous
    has_gradient: bool = True
    peers_error: float = MOST_ERROR  # with more, a peer is left out
    counts_parameters: bool = False  # and their gradients, among the bytes that must move
    limits: tuple[float, ...] = (1.15, 1.30)  # over the stream, where it has no peer. A shape of no model has none

    def inputs(self) -> list[Tensor]:
        tensors = [_random(self.shape, self.dtype) for _ in range(1 + self.others)]
        tensors += [_random(shape, self.weight_dtype or self.dtype) for shape in self.parameters or [self.shape[-1:]]]
        return self.lay_out_inputs(tensors)

    def leaves(self) -> list[Tensor]:
        """The inputs, ready for autograd."""
        tensors = self.inputs()
        return [
            t.requires_grad_(self.has_gradient and n < len(tensors) - self.constants) for n, t in enumerate(tensors)
        ]


def plain_rows(rows: int, cols: int, dtype: torch.dtype = BF16) -> Workload:
    suffix = "" if dtype == BF16 else " " + str(dtype).removeprefix("torch.")
    return Workload(f"{rows} × {cols}{suffix}", (rows, cols), dtype)


_SHAPES = [(1, 4096), (32, 4096), (128, 7168), (448, 1024), (1024, 4096), (4096, 3584), (262144, 128), (32768, 1024)]
_SHAPES += [(16384, 2048), (16384, 4096), (8192, 5120), (8192, 7168), (8192, 8192), (4096, 16384), (2048, 32768)]
_SHAPES += [(1024, 65536), (8192, 4099)]
STANDARD = [*(plain_rows(*shape) for shape in _SHAPES), plain_rows(8192, 4096, F32)]


def of_width(cols: int) -> Workload:
    """About 32 million elements."""
    return plain_rows(-(-(32 << 20) // cols), cols)


def _packed_q(tensors: list[Tensor]) -> list[Tensor]:
    q, weight = tensors
    return [torch.cat([q, q[:, :8], q[:, :8]], dim=1)[:, : q.shape[1]], weight]


def _channels_last_view(tensors: list[Tensor]) -> list[Tensor]:
    x, weight = tensors
    return [as_channels_first(x), weight]


def as_channels_first(tensor: Tensor) -> Tensor:
    return tensor.movedim(-1, 1).contiguous().movedim(1, -1)


def _float32_out(x: Tensor, weight: Tensor) -> Tensor:
    return ours.rms_norm(x, x.shape[-1:], weight, EPS, rounding="before_weight", out_dtype=F32)


WIDTHS = [of_width(cols) for cols in (64, 96, 576, 768, 1152, 2560, 2880, 4099, 6144, 12288, 18432)]
SCALING = [plain_rows(16384, 4096), plain_rows(163840, 4096)]
LAYOUTS = [
    plain_rows(8192, 4096, F16),
    Workload("8192 × 4096, float32 weight", (8192, 4096), weight_dtype=F32),
    Workload(
        "1 × 4096 × 3584, float32 weight and output", (1, 4096, 3584), BF16, _float32_out, llama, weight_dtype=F32
    ),
    Workload("8192 × 4096, misaligned weight", (8192, 4096), lay_out_inputs=lambda t: [t[0], F.pad(t[1], (1, 0))[1:]]),
    Workload("q of a packed qkv, 8192 × 32 × 128", (8192, 32, 128), lay_out_inputs=_packed_q),
    Workload(
        "dy with heads and tokens transposed, 4 × 2048 × 32 × 128",
        (4, 2048, 32, 128),
        lay_out_gradient=lambda dy: dy.transpose(1, 2).contiguous().transpose(1, 2),
    ),
]
AWKWARD = [
    Workload(
        "channels first, 32 × 256 × 64 × 64",
        (32, 64, 64, 256),
        lay_out_inputs=_channels_last_view,
        lay_out_gradient=as_channels_first,
        limits=(2.0, 2.0),
    ),
    dataclasses.replace(plain_rows(4, 1 << 24), limits=()),
]


def add(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return ours.add_rms_norm(x, residual, x.shape[-1:], weight, EPS)


def add_in_place(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return ours.add_rms_norm(x, residual, x.shape[-1:], weight, EPS, out=x, residual_out=residual)


def add_formula(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return formula(total, weight), total


def _gated(rows: int, cols: int, first: bool) -> Workload:
    def fused(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return ours.gated_rms_norm(x, gate, x.shape[-1:], weight, EPS, gate_first=first)

    def written_out(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        silu = F.silu(gate.float())
        return (xhat(x * silu) * weight if first else xhat(x) * weight * silu).to(x.dtype)

    return Workload(
        f"gate {'before' if first else 'after'}, {rows} × {cols}", (rows, cols), BF16, fused, written_out, 1
    )


def _fp8(rows: int, cols: int, scaling: str) -> Workload:
    block_size = 128 if scaling == "block" else None

    def fused(x: Tensor, weight: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return ours.rms_norm_fp8(x, x.shape[-1:], weight, EPS, scale=scale, block_size=block_size)[:2]

    def written_out(x: Tensor, weight: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        y = formula(x, weight).float().unflatten(-1, (-1, block_size or x.shape[-1]))
        divisor = (y.abs().amax(-1, keepdim=True) / 448).clamp(min=1e-30) if scale is None else scale
        data = (y / divisor).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2)
        return data, divisor.squeeze(-1) if scale is None else scale

    def with_scale(tensors: list[Tensor]) -> list[Tensor]:
        return [*tensors, torch.full((1,), 0.05, device="cuda")] if scaling == "given" else tensors

    name = f"FP8, {scaling} scale, {rows} × {cols}"
    return Workload(name, (rows, cols), BF16, fused, written_out, lay_out_inputs=with_scale, has_gradient=False)


def _mxfp8(rows: int, cols: int, scale_format: Any) -> Workload:
    def fused(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return ours.rms_norm_fp8(x, x.shape[-1:], weight, EPS, block_size=32, scale_format=scale_format)[:2]

    def written_out(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        y = formula(x, weight).float().unflatten(-1, (-1, 32))
        exponent = (y.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(-127, 127)
        data = (y * torch.exp2(-exponent)).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2)
        scales = (exponent + 127).to(torch.uint8).squeeze(-1)
        if scale_format == "e8m0_tiled":
            scales = scales.view(rows // 128, 4, 32, cols // 128, 4).transpose(1, 3).flatten()
        return data, scales.view(torch.float8_e8m0fnu)

    # Inductor skips y's rounding, and so gives a few blocks the next scale, with values of half the size.
    name = f"MXFP8, {scale_format}, {rows} × {cols}"
    return Workload(name, (rows, cols), BF16, fused, written_out, has_gradient=False, peers_error=0.06)


FUSION_SHAPES = ((16384, 4096), (8192, 7168), (32, 4096))
FUSIONS = [
    *(Workload(f"add, {r} × {c}", (r, c), BF16, add, add_formula, 1) for r, c in FUSION_SHAPES),
    *(
        Workload(f"add in place, {r} × {c}", (r, c), BF16, add_in_place, add_formula, 1, has_gradient=False)
        for r, c in FUSION_SHAPES
    ),
    *(_gated(r, c, first) for first in (False, True) for r, c in FUSION_SHAPES),
    *(Workload(f"per head, {r} × {c}", (r, c // 128, 128), parameters=((c // 128, 128),)) for r, c in FUSION_SHAPES),
    *(_fp8(r, c, scaling) for scaling in ("row", "block", "given") for r, c in FUSION_SHAPES),
]
MXFP8 = [_mxfp8(r, c, scale_format) for scale_format in ("e8m0", "e8m0_tiled") for r, c in FUSION_SHAPES[:2]]


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return ours.layer_norm(x, x.shape[-1:], weight, bias, EPS)


def torch_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, EPS)


LAYER_NORMS = [
    Workload(f"{r} × {c}", (r, c), BF16, _layer_norm, torch_layer_norm, parameters=((c,), (c,)))
    for r, c in ((16384, 4096), (32768, 1024))
]
