"""The arithmetic, written once for NumPy, torch and JAX.

A library supplies the few operations in which they differ. The fused steps' own arithmetic is in `steps`.
"""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from .dtypes import accumulator, promoted
from .operands import STEP_OF
from .options import Options
from .rounding import roundings
from .steps import steps_in
from .steps.residual import has_total
from .steps.sharing import FURTHER_GRADIENTS


class ArrayOperators(Protocol):
    """What the arrays of all three libraries have."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def reshape(self: "Values", shape: tuple[int, ...], /) -> "Values": ...
    def swapaxes(self: "Values", first: int, second: int, /) -> "Values": ...
    def __getitem__(self: "Values", index: Any, /) -> "Values": ...
    def __neg__(self: "Values") -> "Values": ...
    def __add__(self: "Values", other: "Values | float", /) -> "Values": ...
    def __radd__(self: "Values", other: float, /) -> "Values": ...
    def __sub__(self: "Values", other: "Values", /) -> "Values": ...
    def __mul__(self: "Values", other: "Values | float", /) -> "Values": ...
    def __truediv__(self: "Values", other: "Values | float", /) -> "Values": ...


Values = TypeVar("Values", bound=ArrayOperators)


def _is_less(values: Any, others: Any) -> object:
    """For each element."""
    return values < others


class Formula(abc.ABC, Generic[Values]):
    """One call. The operand x is x going forward, and whatever forward saved in its place going backward."""

    def __init__(
        self, options: Options, operands: Mapping[str, Values], dtypes: Mapping[str, str], axes: tuple[int, ...]
    ) -> None:
        self.options, self.operands, self.dtypes, self.axes = options, operands, dtypes, axes
        total = options.residual_dtype or dtypes.get("residual") or dtypes["x"]
        self.normalised_dtype = total if has_total(options, dtypes) else dtypes["x"]
        self.accumulator = dtypes.get("rstd") or accumulator(self.normalised_dtype)
        self.out_dtype = dtypes.get("dy") or options.out_dtype or dtypes["x"]
        eps = options.eps_for(self.normalised_dtype)
        self.eps = 0.0 if options.clamp else eps  # what is added to the squares
        self.least_root = eps if options.clamp else eps**0.5  # the size of elements at which eps begins to count
        self.formats = roundings(options, dtypes, self.normalised_dtype, self.out_dtype)
        self.steps = steps_in(options, dtypes)
        self.known: dict[str, Values] = {}  # what a step has computed and needs again

    def __contains__(self, name: str) -> bool:
        return name in self.operands

    # ---- What a library supplies.

    @abc.abstractmethod
    def operand(self, name: str, dtype: str | None = None) -> Values:
        """In this dtype, by default that of the sums, and ready to broadcast against x."""

    @abc.abstractmethod
    def converted(self, values: Values, dtype: str) -> Values:
        """For arithmetic in another dtype."""

    @abc.abstractmethod
    def stored(self, values: Values, dtype: str) -> Values:
        """As an array of this dtype would hold them."""

    @abc.abstractmethod
    def rounded_to(self, values: Values, dtype: str) -> Values:
        """They keep their own dtype, and as in the kernels a gradient passes through unrounded."""

    @abc.abstractmethod
    def mean_along(self, values: Values, axes: tuple[int, ...]) -> Values:
        """With the axes kept."""

    @abc.abstractmethod
    def unit_along(self, values: Values, axes: tuple[int, ...]) -> Values | None:
        """A power of two near each row's largest magnitude, or near `least_root`. None if no row needs one."""

    @abc.abstractmethod
    def repeated(self, values: Values, count: int, axis: int) -> Values:
        """Each element along the axis, that many times in a row."""

    @abc.abstractmethod
    def inverse_root(self, mean_square: Values, unit: Values | None) -> Values:
        """1 / sqrt(mean_square + eps / unit²)."""

    @abc.abstractmethod
    def curve(self, values: Values, name: str | None) -> Values:
        """The name is "silu" or "sigmoid"."""

    def slope(self, values: Values, name: str | None) -> Values:
        sigmoid = self.curve(values, "sigmoid")
        slope = sigmoid * (1 + -sigmoid)
        return sigmoid + values * slope if name == "silu" else slope

    @abc.abstractmethod
    def ones_like(self, values: Values) -> Values: ...

    @abc.abstractmethod
    def stack(self, arrays: Sequence[Values], axis: int) -> Values: ...

    @abc.abstractmethod
    def concatenate(self, arrays: Sequence[Values]) -> Values:
        """Along the last axis."""

    @abc.abstractmethod
    def where(self, condition: object, chosen: Values | float, otherwise: Values) -> Values: ...

    @abc.abstractmethod
    def clip(self, values: Values, least: float, most: float | None = None) -> Values: ...

    @abc.abstractmethod
    def padded(self, matrix: Values, rows: int, cols: int) -> Values:
        """With that many more of each, of zeros."""

    @abc.abstractmethod
    def largest(self, values: Values, axes: tuple[int, ...], counts_all: bool = False) -> Values:
        """Magnitude, with the axes kept. Unless it counts all, NaN is 0 and an infinity is float32's largest number."""

    @abc.abstractmethod
    def exponent_above(self, largest: Values, limit: float) -> Values:
        """Of the least power of two that is not below largest / limit."""

    @abc.abstractmethod
    def power_of_two(self, exponent: Values) -> Values: ...

    def for_fp8(self, values: Values) -> Values:
        """In the dtype in which they are scaled."""
        return self.converted(values, "float32")

    def is_zero(self, values: object) -> object:
        """For each element."""
        return values == 0

    def divided(self, values: Values, scale: Values) -> Values:
        """By a scale that may be zero, where a zero stays one."""
        return self.where(self.is_zero(values), values, values / scale)

    # ---- Rows. A GroupNorm's are its groups, whose statistics are repeated for each channel so that they broadcast.

    def mean(self, values: Values) -> Values:
        return self.for_each_channel(self.mean_along(*self._in_rows(values)))

    def unit(self, values: Values) -> Values | None:
        unit = self.unit_along(*self._in_rows(values))
        return None if unit is None else self.for_each_channel(unit)

    def _in_rows(self, values: Values) -> tuple[Values, tuple[int, ...]]:
        """With the axes that a row lies along."""
        if not (groups := self.options.groups):
            return values, self.axes
        shape, channel = values.shape, self.axes[0] % len(values.shape)
        split = values.reshape((*shape[:channel], groups, shape[channel] // groups, *shape[channel + 1 :]))
        return split, tuple(axis for axis in range(1, len(shape) + 1) if axis != channel)

    def for_each_channel(self, statistic: Values) -> Values:
        """From one value for each group of each sample, or for each channel already."""
        if not self.options.groups:
            return statistic
        x, given = self.operands["x"].shape, math.prod(statistic.shape[1:])
        channel = self.axes[0] % len(x)
        shape = (x[0], *(given if axis == channel else 1 for axis in range(1, len(x))))
        return self.repeated(statistic.reshape(shape), x[channel] // given, channel)

    def _for_each_group(self, statistic: Values, groups: int) -> Values:
        return statistic.reshape((statistic.shape[0], groups, math.prod(statistic.shape[1:]) // groups))[:, :, 0]

    # ---- Forward.

    def widest(self, *names: str) -> str:
        """The dtype that holds the sums and each of these operands that is present."""
        return functools.reduce(promoted, [self.dtypes[name] for name in names if name in self], self.accumulator)

    def rounded(self, values: Values, name: str) -> Values:
        """The value of this name, rounded if the call rounds it."""
        return self.rounded_to(values, self.formats[name]) if name in self.formats else values

    def values(self) -> Values:
        """What is normalised."""
        values = self.operand("x")
        for step in self.steps:
            values = step.before_norm(self, values)
        return values

    def _safe_mean(self, values: Values, unit: Values | None) -> Values:
        return self.mean(values) if unit is None else self.mean(values / unit) * unit

    @property
    def cols(self) -> int:
        return math.prod(self.operands["x"].shape[axis] for axis in self.axes)

    @property
    def divisor(self) -> int:
        """Of a row's sum of squares."""
        return 1 if self.options.sums_squares else self.cols

    def _mean_or_sum(self, products: Values) -> Values:
        return self.mean(products) * self.cols if self.options.sums_squares else self.mean(products)

    def _clamped_inverse_root(self, mean_square: Values, unit: Values | None) -> Values:
        """Of a row that has been divided by the unit. Its length, before that, counts as at least `least_root`."""
        unit = self.ones_like(mean_square) if unit is None else unit
        least = self.ones_like(unit) * self.least_root / unit
        least_square = least * least / self.divisor
        rstd = self.inverse_root(self.where(_is_less(mean_square, least_square), least_square, mean_square), None)
        if "length" not in self.formats:
            return rstd
        per_rstd: Values = unit * self.divisor**0.5
        return per_rstd / self.rounded(per_rstd / rstd, "length")

    def normalised(self, values: Values) -> tuple[Values, dict[str, Values]]:
        """xhat and the statistics. Each row is scaled by a power of two, so that its sums stay in range."""
        statistics = {}
        if self.options.skips_norm:
            return values, {"rstd": self.ones_like(self.mean(values))}
        if self.options.centered:
            unit = self.unit(values)
            rough = self._safe_mean(values, unit)
            values = values - rough
            missed = self._safe_mean(values, unit)  # by the mean's own rounding
            statistics["mean"], values = rough + missed, values - missed
        unit = self.unit(values)
        scaled = values if unit is None else values / unit
        inverse_root = self._clamped_inverse_root if self.options.clamp else self.inverse_root
        rstd = inverse_root(self._mean_or_sum(scaled * scaled), unit)
        return scaled * rstd, statistics | {"rstd": rstd if unit is None else rstd / unit}

    def weight(self) -> Values:
        weight = self.operand("weight")
        return weight + self.options.weight_offset if self.options.weight_offset else weight

    def weighted(self, values: Values) -> Values:
        return values * self.weight() if "weight" in self else values

    def rounded_xhat(self, xhat: Values) -> Values:
        """As it meets the weight."""
        if "unit" in self.formats:
            xhat = self.rounded(xhat / self.divisor**0.5, "unit") * self.divisor**0.5
        return self.rounded(xhat, "xhat")

    def affine(self, xhat: Values) -> Values:
        """The norm's result."""
        product = self.rounded(self.weighted(self.rounded_xhat(xhat)), "product")
        return self.rounded(product + self.operand("bias") if "bias" in self else product, "norm")

    def y_from(self, xhat: Values) -> Values:
        y = self.affine(xhat)
        for step in self.steps:
            y = step.after_norm(self, y)
        return y

    def forward(self) -> dict[str, Values]:
        """Every result, not yet rounded to its own dtype. A row's statistics keep the reduced axes."""
        xhat, found = self.normalised(self.values())
        if groups := self.options.groups:
            found = {name: self._for_each_group(each, groups) for name, each in found.items()}
        found["y"] = y = self.y_from(xhat)
        for step in self.steps:
            found |= step.results(self, y)
        return found

    # ---- Tangents. `tangents` has one for each input of forward, as `operand` would give it.

    def tangent_of_values(self, tangents: Mapping[str, Values]) -> Values:
        dvalues = tangents["x"]
        for step in steps_in(self.options, {*self.operands, *tangents}):
            dvalues = step.before_norm_tangent(self, dvalues, tangents)
        return dvalues

    def tangent_of_y(self, xhat: Values, dxhat: Values, tangents: Mapping[str, Values]) -> Values:
        dy = self.weighted(dxhat)
        if "weight" in tangents:
            dy = dy + self.rounded_xhat(xhat) * tangents["weight"]
        if "bias" in tangents:
            dy = dy + tangents["bias"]
        for step in self.steps:
            dy = step.after_norm_tangent(self, dy, xhat, tangents)
        return dy

    # ---- Backward. Each gradient has a term for every element of x; a parameter's is not yet summed.

    def dy(self) -> Values:
        """Summed over y's readers."""
        return sum((self.operand(name) for name in FURTHER_GRADIENTS if name in self), start=self.operand("dy"))

    def _through_rstd(self, dxhat: Values, xhat: Values, rstd: Values) -> Values:
        """The part of the gradient that comes by way of rstd. It is zero in a clamped row, whose rstd is a constant."""
        slope = self._mean_or_sum(dxhat * xhat)
        if self.options.clamp:
            least = rstd * self.least_root
            slope = self.where(_is_less(self.mean(xhat * xhat) * self.cols, least * least), 0, slope)
        return xhat * slope

    def backward(self, names: Sequence[str], xhat: Values, rstd: Values) -> dict[str, Values]:
        dnorm = self.dy()
        for step in reversed(self.steps):
            dnorm = step.after_norm_backward(self, dnorm, xhat)
        dxhat = self.weighted(dnorm)
        dvalues = dxhat if self.options.skips_norm else dxhat - self._through_rstd(dxhat, xhat, rstd)
        dvalues = rstd * (dvalues - self.mean(dxhat) if self.options.centered else dvalues)
        if "dtotal" in self:
            dvalues = dvalues + self.operand("dtotal")
        found = self.through_values([name for name in names if name not in ("dweight", "dbias")], dvalues, xhat)
        if "dweight" in names:  # an xhat that was recovered from y has been rounded already
            found["dweight"] = dnorm * (xhat if self.options.memory_efficient else self.rounded_xhat(xhat))
        return found | {"dbias": dnorm}

    def through_values(self, names: Sequence[str], dvalues: Values, xhat: Values | None = None) -> dict[str, Values]:
        """dx and the steps' own gradients, from that of what is normalised."""
        dx = dvalues
        for step in reversed(self.steps):
            dx = step.before_norm_backward(self, dx)
        return {name: dx if name == "dx" else STEP_OF[name].gradient(self, name, dvalues, xhat) for name in names}
