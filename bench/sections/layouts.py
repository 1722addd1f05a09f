"""Widths and layouts that no tile suits at once: odd widths, weights for a few tokens, and transposed operands."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

import cupy_rmsnorm.torch as ours

from ..harness.workloads import BF16, EPS, Workload, add, add_formula, as_channels_first, of_width, xhat


def _odd(cols: int, limits: tuple[float, ...]) -> Workload:
    return dataclasses.replace(of_width(cols), limits=limits)


def _grouped(shape: tuple[int, int, int], has_bias: bool = False) -> Workload:
    def fused(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return ours.rms_norm(x, x.shape[-1:], weight, EPS, bias=bias)

    def written_out(x: Tensor, weight: Tensor, bias: Tensor | int = 0) -> Tensor:
        return (xhat(x) * weight + bias).to(x.dtype)

    each = "token" if shape[1] == 1 else f"{shape[1]} tokens"
    return Workload(
        f"a weight for each {each}{', shared bias' * has_bias}, {' × '.join(map(str, shape))}",
        shape,
        ours=fused,
        formula=written_out,
        parameters=((shape[0], 1, shape[2]), *[shape[2:]] * has_bias),
        counts_parameters=True,
        limits=(1.15, 1.5 if shape[1] == 1 else 1.6),
    )


def _channels_first(channels: int) -> Workload:
    samples = 32768 // channels
    return Workload(
        f"channels first, {samples} × {channels} × 32 × 32",
        (samples, 32, 32, channels),
        lay_out_inputs=lambda tensors: [as_channels_first(tensors[0]), *tensors[1:]],
        lay_out_gradient=as_channels_first,
        limits=(1.6, 2.0),
    )


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.t().contiguous().t()


def _few_transposed(rows: int, limits: tuple[float, ...]) -> Workload:
    return Workload(
        f"x transposed, {rows} × {(32 << 20) // rows}",
        (rows, (32 << 20) // rows),
        lay_out_inputs=lambda tensors: [_transposed(tensors[0]), *tensors[1:]],
        lay_out_gradient=_transposed,
        limits=limits,
    )


def _channels_last(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensors[0].contiguous(memory_format=torch.channels_last), *tensors[1:]]


def _over_three_axes(x: Tensor, weight: Tensor) -> Tensor:
    return (xhat(x.flatten(1)).view(x.shape) * weight).to(x.dtype)


WORKLOADS = [
    *(_odd(cols, (1.5, 1.6)) for cols in (33, 50, 65, 100, 129, 150)),
    *(_odd(cols, (1.2, 1.3)) for cols in (1025, 2049, 3001)),
    *(_odd(cols, ()) for cols in (8191, 16385)),
    *(_grouped(shape) for shape in ((14000, 1, 1152), (131072, 1, 128), (7000, 4, 1152), (32768, 8, 128))),
    *(_grouped(shape, has_bias=True) for shape in ((7000, 4, 1152), (32768, 8, 128))),
    *(_channels_first(channels) for channels in (768, 1024, 1536, 2048)),
    Workload("only dy transposed, 8192 × 4096", (8192, 4096), lay_out_gradient=_transposed, limits=(4, 4)),
    Workload(
        "only the residual transposed, 8192 × 4096",
        (8192, 4096),
        BF16,
        add,
        add_formula,
        others=1,
        lay_out_inputs=lambda tensors: [tensors[0], _transposed(tensors[1]), tensors[2]],
        limits=(4, 4),
    ),
    _few_transposed(2, ()),
    _few_transposed(8, (4, 4)),  # no model has it either, but it guards against a cliff
    Workload(
        "channels last, over C, H and W, 512 × 64 × 32 × 32",
        (512, 64, 32, 32),
        ours=lambda x, weight: ours.rms_norm(x, weight.shape, weight, EPS),
        formula=_over_three_axes,
        parameters=((64, 32, 32),),
        lay_out_inputs=_channels_last,
        lay_out_gradient=lambda dy: _channels_last([dy])[0],
        limits=(4, 4),
    ),
]
