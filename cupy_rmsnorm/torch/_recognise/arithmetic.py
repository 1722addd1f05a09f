"""What a recognised module computes, for which calls, and how to run that."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch.norm import NormSettings, norm_settings
from .._dispatch.route import normalize


class Dtypes(NamedTuple):
    """Those of one call. None stands for an operand that is absent."""

    x: torch.dtype
    gate: torch.dtype | None
    parameters: torch.dtype | None


class PatchOptions(NamedTuple):
    """Those of patch's options that a norm keeps. They are pickled by name."""

    memory_efficient: bool = False
    layer_norms: bool = False
    exact: bool = True
    skips_small: bool = False  # as fuse=True does


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """What a module computes, and the calls on which a probe has confirmed that."""

    weight: str | None  # attribute names
    bias: str | None
    eps: float | None
    shape: tuple[int, ...] | None  # None: one axis, however wide
    group_size: int | None
    weight_offset: float
    activation: str | None
    gate_first: bool
    centered: bool = False
    sums_squares: bool = False  # in place of taking their mean, which makes it an L2 norm
    groups: int | None = None  # of a GroupNorm
    axis: int | None = None  # 1 for channels first
    flattens: bool = False  # a weight of a shape like (C, 1, 1)
    clamp: bool = False  # eps is F.normalize's least length
    is_exact: bool = True  # or else it rounds otherwise in 16 bits
    fixed_order: str | None = None  # of the result in memory, whatever the input's: "contiguous" or "channels last"
    offset_is_rounded: bool = False  # to the weight's dtype
    rounding: str = "once"
    further_roundings: tuple[str, ...] = ()  # the options that ask for them, such as "stepwise" for a gate's
    output: str = "input"  # its dtype: that, "promoted" with the weight's, or "narrow weight" as in T5
    native: str | None = None  # the norm function of torch's that its own forward calls, if it calls nothing else

    # The calls on which it was seen to be right. Any other goes to the module's own forward.
    dtypes: tuple[Dtypes, ...] = ()
    ranks: tuple[int, ...] = ()
    least_sizes: tuple[tuple[int, int, int], ...] = ()  # a rank, an axis, and its least size
    # If CUDA's autocast changes the forward, the dtypes for which it then computes and returns float32.
    widened_dtypes: tuple[Dtypes, ...] | None = None

    def under(self, settings: PatchOptions) -> "Arithmetic | str":
        """This arithmetic, limited to the calls that the options allow. If they allow none, the reason as text."""
        is_loose = settings.exact and not self.is_exact
        # Vision models leave a norm's precision to autocast, under which it is float32's.
        serves_float32 = self.axis is not None
        lacking = {}
        if self.centered and not settings.layer_norms:
            lacking["layer_norms=True"] = f"it is a {self._kind}"
        if is_loose and not serves_float32:
            lacking["exact=False"] = "it rounds in a way that the kernels do not"
        if lacking:
            return f"{', and '.join(lacking.values())}; {' with '.join(lacking)} would take it"
        wide = tuple(each for each in self.dtypes if all(dtype is None or dtype.itemsize > 2 for dtype in each))
        return dataclasses.replace(self, dtypes=wide) if is_loose else self

    @property
    def _kind(self) -> str:
        return "GroupNorm" if self.groups else "LayerNorm"

    def _is_widened(self, x: Tensor, gate: Tensor | None, parameter: Tensor | None) -> bool:
        if self.widened_dtypes is None or not torch.is_autocast_enabled("cuda"):
            return False
        return any(each is not None and each.itemsize == 2 for each in (x, gate, parameter))

    def serves(self, x: Tensor, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> bool:
        if x.ndim not in self.ranks:
            return False
        if self.shape and tuple(x.shape[self.axis or -len(self.shape) :][: len(self.shape)]) != self.shape:
            return False
        if gate is not None and not (isinstance(gate, Tensor) and gate.shape == x.shape):
            return False
        parameter = bias if weight is None else weight
        if bias is not None and weight is not None and bias.dtype != weight.dtype:
            return False
        for rank, axis, least in self.least_sizes:
            if x.ndim == rank and x.shape[axis] < least:
                return False
        dtypes = (x.dtype, None if gate is None else gate.dtype, None if parameter is None else parameter.dtype)
        return dtypes in ((self.widened_dtypes or ()) if self._is_widened(x, gate, parameter) else self.dtypes)

    def norm(
        self, x: Tensor, gate: Tensor | None, weight: Tensor | None, memory_efficient: bool, widened: bool = False
    ) -> NormSettings:
        rounding, out_dtype, further = self.rounding, None, self.further_roundings
        if widened or self._is_widened(x, gate, weight):
            rounding, out_dtype, further = "once", torch.float32, ()
        elif weight is not None and weight.dtype != x.dtype and self.output != "input":
            out_dtype = torch.promote_types(x.dtype, weight.dtype)
            if self.output == "narrow weight":
                out_dtype, rounding = (weight.dtype, rounding) if weight.itemsize == 2 else (out_dtype, "once")
        shape = (self.group_size,) if self.group_size else self.shape or (x.shape[self.axis or -1],)
        if self.groups:  # on a GPU, torch's result is contiguous whatever the input's layout
            return norm_settings(
                shape,
                axis=1,
                groups=self.groups,
                eps=self.eps,
                centered=True,
                out_dtype=out_dtype,
                y_order=tuple(range(x.ndim)),
            )
        gating = {} if gate is None else {"activation": self.activation, "gate_first": self.gate_first}
        return norm_settings(
            shape,
            axis=self.axis,
            eps=self.eps,
            weight_offset=0.0 if self.offset_is_rounded else self.weight_offset,
            rounding=rounding,
            out_dtype=out_dtype,
            memory_efficient=memory_efficient and gate is None and not self.clamp,
            centered=self.centered,
            sums_squares=self.sums_squares,
            clamp=self.clamp,
            **gating,
            **dict.fromkeys(further, True),
        )

    def apply(
        self,
        norm: NormSettings,
        x: Tensor,
        gate: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        normalize: Callable[..., Sequence[Tensor]] = normalize,
    ) -> Tensor:
        if self.flattens:
            weight, bias = [each if each is None else each.flatten() for each in (weight, bias)]
        if self.fixed_order == "channels last":
            x = x if x.movedim(1, -1).is_contiguous() else x.movedim(1, -1).contiguous().movedim(-1, 1)
        elif self.fixed_order and not x.is_nested:
            x = x.contiguous()
        if self.offset_is_rounded and weight is not None:
            weight = weight + self.weight_offset
        if size := self.group_size:
            x = _in_groups(x, size)
            gate, weight, bias = [each if each is None else _in_groups(each, size) for each in (gate, weight, bias)]
        y = (normalize(norm, x, weight, bias) if gate is None else normalize(norm, x, weight, bias, gate=gate))[0]
        return y.flatten(-2) if size else y

    @property
    def is_usual(self) -> bool:
        """Whether the kernels get only the input and the weight, so that a prepared call's guard is test enough."""
        is_more = self.bias or self.activation or self.group_size or self.offset_is_rounded or self.flattens
        return self.weight is not None and not (is_more or self.fixed_order or self.least_sizes)

    def summary(self, memory_efficient: bool) -> str:
        words = ["rounds once" if self.rounding == "once" else "rounds before the weight"]
        other_ranks = [str(rank) for rank in range(2, 5) if rank not in self.ranks and rank >= len(self.shape or ())]
        serves_16_bits = any(x_dtype.itemsize == 2 for x_dtype, *_ in self.dtypes)
        for applies, text in (
            (self.centered, self._kind),
            (self.sums_squares, "L2"),
            ("stepwise" in self.further_roundings, "rounds its gate's product"),
            (self.axis and not self.groups, "channels first"),
            (not self.is_exact and serves_16_bits, "inexact: rounds otherwise than its own forward in 16 bits"),
            (
                not (self.is_exact or serves_16_bits),
                "keeps its own forward for 16-bit inputs outside autocast, which exact=False would take",
            ),
            (not self.weight, "no weight"),
            (self.weight_offset, "1 + weight"),
            (self.bias, "bias"),
            (self.output == "narrow weight", "output in a 16-bit weight's dtype"),
            (self.group_size, f"groups of {self.group_size}"),
            (self.activation, f"{self.activation} gate {'before' if self.gate_first else 'after'}"),
            (other_ranks and not self.axis, f"keeps its own forward for inputs of rank {' and '.join(other_ranks)}"),
            (
                any(least > 1 for *_, least in self.least_sizes),
                "keeps its own forward for sizes of 1 that it tests for",
            ),
            (self.widened_dtypes == (), "keeps its own forward for 16-bit inputs under autocast"),
            (memory_efficient and not (self.activation or self.clamp), "memory-efficient"),
        ):
            if applies:
                words.append(text)
        return ", ".join(words)


def _in_groups(tensor: Tensor, size: int) -> Tensor:
    return tensor.unflatten(-1, (tensor.shape[-1] // size, size))  # type: ignore[no-any-return]
