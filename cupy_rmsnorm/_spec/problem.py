"""A checked call's shapes, dtypes and options. Sizes may be torch's symbolic integers."""

import dataclasses
import functools
from collections.abc import Sequence

from .dtypes import accumulator
from .operands import OPERANDS, Role, is_backward
from .options import Options
from .rounding import roundings
from .steps import steps_in
from .steps.base import Costs
from .strides import Spec, dense, is_one


@dataclasses.dataclass(frozen=True)
class Problem:
    options: Options
    axes: tuple[int, ...]  # reduced, ascending. Of a GroupNorm, only the channels'
    group_axes: tuple[int, ...]  # the other axes that a parameter varies along
    operands: tuple[tuple[str, Spec], ...]  # the caller's arrays, then the results to allocate
    given: int  # how many are the caller's
    results: tuple[str, ...]

    @functools.cached_property
    def _specs(self) -> dict[str, Spec]:
        return dict(self.operands)

    def __getitem__(self, name: str) -> Spec:
        return self._specs[name]

    def __contains__(self, name: str) -> bool:
        return name in self._specs

    @property
    def fresh(self) -> tuple[tuple[str, Spec], ...]:
        return self.operands[self.given :]

    @property
    def backward(self) -> bool:
        return is_backward(self.results)

    @property
    def from_output(self) -> bool:
        """Whether the operand x holds y."""
        return self.backward and self.options.memory_efficient

    def dtype(self, name: str) -> str | None:
        return self[name].dtype if name in self else None

    @property
    def normalised_dtype(self) -> str:
        return self.dtype("total") or self["x"].dtype

    @property
    def out_dtype(self) -> str:
        """y's dtype, before any quantisation."""
        return self.dtype("dy") or self.options.out_dtype or self["x"].dtype

    @property
    def accumulator(self) -> str:
        return self.dtype("rstd") or accumulator(self.normalised_dtype)

    @property
    def eps(self) -> float:
        return self.options.eps_for(self.accumulator)

    @property
    def roundings(self) -> dict[str, str]:
        dtypes = {name: spec.dtype for name, spec in self.operands}
        return roundings(self.options, dtypes, self.normalised_dtype, self.out_dtype)

    @property
    def costs(self) -> Costs:
        """Of its fused steps together."""
        each = [step.costs_in(self._specs) for step in steps_in(self.options, self._specs)]
        return Costs(*map(max, zip(Costs(), *each, strict=True)))

    @property
    def whole_axes(self) -> tuple[int, ...]:
        """Those that a statistic is taken over, or that scales are tiled over. One device must have all of them."""
        if self.options.tiles_scales:
            return tuple(range(len(self["x"].shape)))
        return tuple(range(1, len(self["x"].shape))) if self.options.groups else self.axes

    def is_in_tiles(self, name: str) -> bool:
        """Whether an operand is flat, in a GEMM's layout, and so lies along none of x's axes."""
        return name == "scale_out" and self.options.tiles_scales

    def axes_of(self, name: str) -> Sequence[int | None]:
        """For each of an operand's axes, x's that it lies along."""
        if self.options.groups and OPERANDS[name].role is Role.STATISTIC:
            return 0, None
        if self.is_in_tiles(name):
            return (None,)
        return axes_along_x(name, len(self[name].shape), self.axes, len(self["x"].shape))

    def row_axes_of(self, name: str) -> list[int | None]:
        """The same, with None for one that is reduced or broadcast. The others may be sharded."""
        may_broadcast = OPERANDS[name].role in (Role.PARAMETER, Role.TABLE)
        pairs = zip(self.axes_of(name), self[name].shape, strict=True)
        return [None if axis in self.whole_axes or (may_broadcast and size == 1) else axis for axis, size in pairs]

    def varying_axes(self, name: str) -> tuple[int, ...]:
        """Those that are not reduced, along which a parameter or its gradient varies."""
        return tuple(axis for axis, n in enumerate(self.along_x(name).shape) if axis not in self.axes and not is_one(n))

    def is_grouped(self, name: str) -> bool:
        """Whether a parameter, or its gradient, is there and differs from group to group."""
        return name in self and any(axis in self.group_axes for axis in self.varying_axes(name))

    @property
    def varies_within_groups(self) -> bool:
        """Whether a parameter does. That happens only in a pass for some of the gradients."""
        parameters = (name for name, _ in self.operands if OPERANDS[name].role is Role.PARAMETER)
        return any(axis not in self.group_axes for name in parameters for axis in self.varying_axes(name))

    def along_x(self, name: str) -> Spec:
        """An operand with an axis for each of x's. Those of size 1 have stride 0."""
        if self.is_in_tiles(name):  # the kernels find a place from the row's number
            numbers = dense((*self["x"].shape[:-1], 1), "uint8")
            return _along_x(numbers, range(len(numbers.shape)), len(numbers.shape))
        return _along_x(self[name], self.axes_of(name), len(self["x"].shape))


def axes_along_x(name: str, rank: int, reduced: Sequence[int], x_rank: int) -> Sequence[int | None]:
    role = OPERANDS[name].role
    if role is Role.SCALAR:
        return [None] * rank
    if role is Role.STATISTIC:
        return [axis for axis in range(x_rank) if axis not in reduced]
    return reduced if role is Role.PARAMETER and rank == len(reduced) else range(x_rank - rank, x_rank)


def _along_x(spec: Spec, axes: Sequence[int | None], x_rank: int) -> Spec:
    shape, strides = [1] * x_rank, [0] * x_rank
    for axis, size, stride in zip(axes, spec.shape, spec.strides, strict=True):
        if axis is not None and not is_one(size):
            shape[axis], strides[axis] = size, stride
    return Spec(tuple(shape), tuple(strides), spec.dtype)
