"""What a recognised module computes, for which calls, and how to run that."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dispatch.norm import RMS, Norm, gated_norm, plain_norm
from .._dispatch.route import normalize


@dataclasses.dataclass(frozen=True)
class Recipe:
    weight: str | None  # attribute names
    bias: str | None
    eps: float | None
    shape: tuple[int, ...] | None  # None: the input's last axis, however wide
    group_size: int | None
    weight_offset: float
    activation: str | None
    gate_first: bool
    offset_is_rounded: bool = False  # to the weight's dtype
    rounding: str = "once"
    output: str = "input"  # its dtype: that, "promoted" with the weight's, or "narrow weight" as in T5

    # The calls on which it was seen to be right. Any other goes to the module's own forward.
    dtypes: tuple[tuple[Any, ...], ...] = ()  # of the input, the gate and the parameters; None where absent
    ranks: tuple[int, ...] = ()
    least_sizes: tuple[tuple[int, int, int], ...] = ()  # a rank, an axis, and its least size
    widens_under_autocast: bool = False

    def serves(self, x: Tensor, gate: Any, weight: Any, bias: Any) -> bool:
        if x.ndim not in self.ranks or (self.shape and tuple(x.shape[-len(self.shape) :]) != self.shape):
            return False
        if gate is not None and not (isinstance(gate, Tensor) and gate.shape == x.shape):
            return False
        parameter = bias if weight is None else weight
        if bias is not None and bias.dtype != parameter.dtype:
            return False
        for rank, axis, least in self.least_sizes:
            if x.ndim == rank and x.shape[axis] < least:
                return False
        if self.widens_under_autocast and x.itemsize == 2 and torch.is_autocast_enabled(x.device.type):
            return False
        dtypes = (x.dtype, None if gate is None else gate.dtype, None if parameter is None else parameter.dtype)
        return dtypes in self.dtypes

    def norm(self, x: Tensor, gate: Any, weight: Any, memory_efficient: bool) -> Norm:
        rounding, out_dtype = self.rounding, None
        if weight is not None and weight.dtype != x.dtype and self.output != "input":
            out_dtype = torch.promote_types(x.dtype, weight.dtype)
            if self.output == "narrow weight":
                out_dtype, rounding = (weight.dtype, rounding) if weight.itemsize == 2 else (out_dtype, "once")
        shape = (self.group_size,) if self.group_size else self.shape or (x.shape[-1],)
        axis = post_activation = None
        offset = 0.0 if self.offset_is_rounded else self.weight_offset
        if gate is None:
            return plain_norm(
                shape, self.eps, offset, rounding, out_dtype, memory_efficient, RMS, axis, post_activation
            )
        return gated_norm(shape, self.eps, offset, rounding, out_dtype, False, self.activation, self.gate_first)

    def apply(
        self, norm: Norm, x: Any, gate: Any, weight: Any, bias: Any, normalize: Callable[..., Any] = normalize
    ) -> Tensor:
        if self.offset_is_rounded:
            weight = weight + self.weight_offset
        if size := self.group_size:
            given = (x, gate, weight, bias)
            x, gate, weight, bias = [t if t is None else t.unflatten(-1, (t.shape[-1] // size, size)) for t in given]
        y: Tensor = (normalize(norm, x, weight, bias) if gate is None else normalize(norm, x, weight, bias, gate=gate))[
            0
        ]
        return y.flatten(-2) if size else y

    @property
    def is_usual(self) -> bool:
        """Whether the kernels get just the input and the weight, and dtypes and the rank decide if it serves."""
        is_more = self.bias or self.activation or self.group_size or self.offset_is_rounded
        return self.weight is not None and not (is_more or self.least_sizes)

    def summary(self, memory_efficient: bool) -> str:
        words = ["rounds once" if self.rounding == "once" else "rounds before the weight"]
        other_ranks = [str(rank) for rank in range(2, 5) if rank not in self.ranks and rank >= len(self.shape or ())]
        for applies, text in (
            (not self.weight, "no weight"),
            (self.weight_offset, "1 + weight"),
            (self.bias, "bias"),
            (self.output == "narrow weight", "output in a 16-bit weight's dtype"),
            (self.group_size, f"groups of {self.group_size}"),
            (self.activation, f"{self.activation} gate {'before' if self.gate_first else 'after'}"),
            (other_ranks, f"keeps its own forward for inputs of rank {' and '.join(other_ranks)}"),
            (
                any(least > 1 for *_, least in self.least_sizes),
                "keeps its own forward for sizes of 1 that it tests for",
            ),
            (self.widens_under_autocast, "keeps its own forward for 16-bit inputs under autocast"),
            (memory_efficient and not self.activation, "memory-efficient"),
        ):
            words += [text] if applies else []
        return ", ".join(words)
