"""The formula in float64 NumPy: the specification, and what runs for arrays in host memory.

Results are left unrounded, except where a later step reads the rounded value.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from .curves import curve_at, numpy_erf
from .dtypes import converted
from .formula import Formula
from .operands import OPERANDS, Role, is_column_sum, through_total
from .problem import Problem
from .projection import NORMS_OPERANDS, ProjectionProblem

Floats = NDArray[np.float64]


def evaluate(problem: Problem, inputs: Mapping[str, NDArray[np.generic]]) -> dict[str, Floats]:
    operands = {name: np.asarray(array, np.float64) for name, array in inputs.items()}
    for name, values in operands.items():
        role = OPERANDS[name].role
        # A GroupNorm's statistics keep their own shape, and the formula repeats them for each channel.
        is_rows_statistic = role is Role.STATISTIC and not problem.options.groups
        if role is Role.PARAMETER or is_rows_statistic:
            operands[name] = values.reshape(problem.along_x(name).shape)
    formula = _Float64(problem.options, operands, {name: problem[name].dtype for name in inputs}, problem.axes)
    with np.errstate(all="ignore"):
        found = _gradients(problem, formula) if problem.backward else formula.forward()
    return {name: np.asarray(found[name]).reshape(problem[name].shape) for name in problem.results}


def evaluate_projection(problem: ProjectionProblem, inputs: Mapping[str, NDArray[np.generic]]) -> list[Floats]:
    """Each step but the last is rounded to the call's dtype."""

    def rounded(values: Floats) -> Floats:
        return converted(values, problem.dtype).astype(np.float64)

    y = evaluate(problem.norm, {name: inputs[name] for name in NORMS_OPERANDS if name in inputs})["y"]
    with np.errstate(all="ignore"):
        outputs = []
        for names in problem.linears:
            product = rounded(y) @ inputs[names.matrix].astype(np.float64).T
            has_bias = names.bias in inputs
            outputs.append(rounded(product) + inputs[names.bias].astype(np.float64) if has_bias else product)
        if activation := problem.settings.activation:
            return [rounded(curve_at(rounded(outputs[0]), activation, np.exp, numpy_erf)) * rounded(outputs[1])]
    return outputs


def _gradients(problem: Problem, formula: "_Float64") -> dict[str, Floats]:
    given = formula.operands
    if "dy" in given:
        rstd, mean = (formula.for_each_channel(given.get(name, np.zeros(()))) for name in ("rstd", "mean"))
        terms = formula.backward(problem.results, (formula.values() - mean) * rstd, rstd)
    else:  # only the total was used
        terms = dict.fromkeys(problem.results, np.zeros(given["x"].shape))
        terms |= formula.through_values(through_total(problem.results), given["dtotal"])
    for name in filter(is_column_sum, problem.results):
        terms[name] = terms[name].sum(tuple(axis for axis, n in enumerate(problem.along_x(name).shape) if n == 1))
    return terms


class _Float64(Formula[Floats]):  # type: ignore[type-var]
    def operand(self, name: str, dtype: str | None = None) -> Floats:
        return self.operands[name]

    def rounded_to(self, values: Floats, dtype: str) -> Floats:
        return converted(values, dtype).astype(np.float64)

    def converted(self, values: Floats, dtype: str) -> Floats:
        return self.rounded_to(values, dtype)

    def stored(self, values: Floats, dtype: str) -> Floats:
        return self.rounded_to(values, dtype)

    def mean_along(self, values: Floats, axes: tuple[int, ...]) -> Floats:
        total: Floats = np.sum(values, axis=axes, keepdims=True)
        return total / np.float64(math.prod(values.shape[axis] for axis in axes))

    def repeated(self, values: Floats, count: int, axis: int) -> Floats:
        return np.repeat(values, count, axis)

    def unit_along(self, values: Floats, axes: tuple[int, ...]) -> Floats:
        largest = np.max(np.abs(values), axis=axes, keepdims=True, initial=self.least_root)
        unit: Floats = np.ldexp(0.5, np.frexp(np.where(np.isfinite(largest), largest, 1))[1])
        return unit

    def inverse_root(self, mean_square: Floats, unit: Floats | None) -> Floats:
        return np.divide(1, np.sqrt(mean_square + (self.eps if unit is None else self.eps / unit / unit)))  # type: ignore[no-any-return]

    def curve(self, values: Floats, name: str | None) -> Floats:
        sigmoid: Floats = 1 / (1 + np.exp(-values))
        return values * sigmoid if name == "silu" else sigmoid

    def slope(self, values: Floats, name: str | None) -> Floats:
        """1 - sigmoid would cancel."""
        sigmoid = self.curve(values, "sigmoid")
        slope: Floats = sigmoid / (1 + np.exp(values))
        return sigmoid + values * slope if name == "silu" else slope

    def ones_like(self, values: Floats) -> Floats:
        return np.ones_like(values)

    def stack(self, arrays: Sequence[Floats], axis: int) -> Floats:
        return np.stack(arrays, axis)

    def concatenate(self, arrays: Sequence[Floats]) -> Floats:
        return np.concatenate(arrays, -1)

    def where(self, condition: object, chosen: Floats | float, otherwise: Floats) -> Floats:
        return np.where(np.asarray(condition), chosen, otherwise)

    def clip(self, values: Floats, least: float, most: float | None = None) -> Floats:
        return np.clip(values, least, most)

    def padded(self, matrix: Floats, rows: int, cols: int) -> Floats:
        return np.pad(matrix, ((0, rows), (0, cols)))

    def largest(self, values: Floats, axes: tuple[int, ...], counts_all: bool = False) -> Floats:
        larger = np.maximum if counts_all else np.fmax
        largest: Floats = larger.reduce(np.abs(values), axis=axes, keepdims=True, initial=0)
        return largest if counts_all else np.minimum(largest, np.finfo(np.float32).max)

    def for_fp8(self, values: Floats) -> Floats:
        return values

    def exponent_above(self, largest: Floats, limit: float) -> Floats:
        return np.ceil(np.log2(largest / limit))

    def power_of_two(self, exponent: Floats) -> Floats:
        return np.exp2(exponent)
