"""The arithmetic in float64 NumPy: the specification, and what runs for arrays in host memory.

Results are left unrounded, except where a later step reads the rounded value.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .dtypes import FP8_LARGEST, converted, promoted
from .operands import OPERANDS, Role, is_column_sum
from .problem import Problem

Floats = NDArray[np.float64]
_FLOAT32 = np.finfo(np.float32)


def evaluate(problem: Problem, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Floats]:
    with np.errstate(all="ignore"):
        formula = _Formula(problem, inputs)
        found = formula.backward() if problem.backward else formula.forward()
    return {name: np.asarray(found[name]).reshape(problem[name].shape) for name in problem.results}


def _rounded(values: Floats, dtype: str | None) -> Floats:
    return values if dtype is None else converted(values, dtype).astype(np.float64)


def _activated(values: Floats, curve: str | None) -> tuple[Floats, Floats]:
    """The activation and its derivative."""
    sigmoid = 1 / (1 + np.exp(-values))
    slope = sigmoid / (1 + np.exp(values))
    return (values * sigmoid, sigmoid + values * slope) if curve == "silu" else (sigmoid, slope)


class _Formula:
    def __init__(self, problem: Problem, inputs: Mapping[str, NDArray[Any]]) -> None:
        self.problem, self.options, self.axes = problem, problem.options, problem.axes
        self.given: dict[str, Floats] = {}
        for name, array in inputs.items():
            values = np.asarray(array, np.float64)
            if OPERANDS[name].role is Role.PARAMETER:
                values = values.reshape(problem.along_x(name).shape)
            elif OPERANDS[name].role is Role.STATISTIC:
                values = np.expand_dims(values, self.axes)
            self.given[name] = values
        self.weight = self.given.get("weight", 1.0)
        if "weight" in self.given and self.options.weight_offset:
            self.weight = self.weight + self.options.weight_offset
        self.steps = problem.roundings
        self.factor = _rounded(1 + self.given["gain"], self.steps.factor) if "gain" in self.given else 1.0
        self.before: Any = 1.0
        self.after: Any = 1.0
        if "gate" in self.given:
            value, self.slope = _activated(self.given["gate"], self.options.activation)
            self.before, self.after = (value, self.after) if self.options.gate_first else (self.before, value)

    def mean(self, values: Floats) -> Floats:
        total: Floats = np.sum(values, axis=self.axes, keepdims=True)
        return total / np.prod([values.shape[axis] for axis in self.axes], dtype=np.float64)

    def unit(self, values: Floats, least: float = 0.0) -> Floats:
        """A power of two near each row's largest magnitude, so that scaled squares stay in range."""
        largest = np.max(np.abs(values), axis=self.axes, keepdims=True, initial=least)
        unit: Floats = np.ldexp(0.5, np.frexp(np.where(np.isfinite(largest), largest, 1))[1])
        return unit

    def affine(self, xhat: Floats) -> Floats:
        product = _rounded(_rounded(xhat, self.steps.xhat) * self.weight, self.steps.product)
        return _rounded(product + self.given["bias"] if "bias" in self.given else product, self.steps.norm)

    def rotated(self, values: Floats, backward: bool = False) -> Floats:
        """With R(a, b) = (-b, a) for each pair: values · cos + R(values) · sin, or its transpose."""
        columns, steps = np.arange(self.problem.rotary_dim), self.steps
        half = len(columns) // 2
        pair, is_second = np.divmod(columns, 2) if self.options.interleaved else np.divmod(columns, half)[::-1]
        sign = 2 * is_second - 1
        partners = columns - sign * (1 if self.options.interleaved else half)
        cos, sin = (t[..., pair] if t.shape[-1] == half else t for t in (self.given["cos"], self.given["sin"]))
        own = values[..., columns]
        if backward:
            turned = own * cos + (own * sin * sign)[..., partners]
        else:
            turned = _rounded(own * cos, steps.cos) + _rounded(own[..., partners] * sin * sign, steps.sin)
            turned = _rounded(turned, steps.rotated)
        return np.concatenate([turned, values[..., len(columns) :]], axis=-1)

    def after_norm(self, norm: Floats) -> Floats:
        if "cos" in self.given:
            return self.rotated(norm)
        if self.options.post_activation:
            return _activated(norm, self.options.post_activation)[0]
        gained = _rounded(norm * self.after * self.factor, self.steps.gained)
        return _rounded(gained + self.given["shift"], self.steps.shifted) if "shift" in self.given else gained

    def total(self) -> Floats:
        problem, branch = self.problem, self.given["x"]
        dtypes = [problem[name].dtype for name in ("x", "residual", "x_scale") if name in problem]
        wide = functools.reduce(promoted, dtypes, problem.accumulator)
        if "x_scale" in self.given:
            branch = _rounded(branch * self.given["x_scale"], self.steps.branch or wide)
        return _rounded(_rounded(branch + self.given["residual"], wide), problem.normalised_dtype)

    def forward(self) -> dict[str, Floats]:
        problem, found, values = self.problem, {}, self.given["x"]
        if "residual" in self.given:
            values = found["total"] = self.total()
        values = values * self.before
        if self.options.centered:
            unit = self.unit(values)
            rough = self.mean(values / unit) * unit
            missed = self.mean((values - rough) / unit) * unit  # by the mean's own rounding
            found["mean"], values = rough + missed, values - rough - missed
        unit = self.unit(values, problem.eps**0.5)
        scaled_rstd = 1 / np.sqrt(self.mean(np.square(values / unit)) + problem.eps / unit / unit)
        found["rstd"] = scaled_rstd / unit
        found["y"] = found["normalized"] = self.after_norm(self.affine(values / unit * scaled_rstd))
        if fp8 := self.options.fp8_dtype:
            # An infinity would saturate, so it becomes NaN. A finite y that overflows its dtype still saturates.
            y = _rounded(found["y"], problem.out_dtype) + found["y"] * 0
            found["y"], found["scale_out"] = self.quantize(y, fp8)
        return found

    def quantize(self, y: Floats, fp8: str) -> tuple[Floats, Floats]:
        shape, axes, limit = y.shape, self.axes, FP8_LARGEST[fp8]
        if block_size := self.options.block_size:
            axis = axes[0]
            y, axes = y.reshape(*shape[:axis], shape[axis] // block_size, block_size, *shape[axis + 1 :]), (axis + 1,)
        if "scale" in self.given:
            scale = self.given["scale"].reshape(())
        else:
            largest = np.minimum(np.fmax.reduce(np.abs(y), axis=axes, keepdims=True, initial=0), _FLOAT32.max)
            scale = largest / limit
            scale = np.exp2(np.ceil(np.log2(scale))) if self.options.power_of_two else _rounded(scale, "float32")
            scale = np.where(largest == 0, 1, np.maximum(scale, _FLOAT32.tiny))
        return np.clip(np.where(y == 0, y, y / scale), -limit, limit).reshape(shape), scale

    def backward(self) -> dict[str, Floats]:
        given = self.given
        if "dy" in given:
            terms = self.through_norm(given["dy"])
        else:
            terms = dict.fromkeys(self.problem.results, np.zeros(given["x"].shape)) | {"dresidual": given["dtotal"]}
        terms["dx"] = terms["dresidual"] * self.before * given.get("x_scale", 1.0)
        terms["dx_scale"] = terms["dresidual"] * given.get("branch", 0.0)
        for name in filter(is_column_sum, self.problem.results):
            terms[name] = terms[name].sum(tuple(a for a, n in enumerate(self.problem.along_x(name).shape) if n == 1))
        return terms

    def through_norm(self, dy: Floats) -> dict[str, Floats]:
        """dresidual is the gradient of what is normalised. A parameter's is not yet summed down the rows."""
        given, x, rstd = self.given, self.given["x"], self.given["rstd"]
        xhat = (x * self.before - given.get("mean", 0.0)) * rstd
        norm = self.affine(xhat)
        dnorm = self.rotated(dy, backward=True) if "cos" in given else dy * self.after * self.factor
        if self.options.post_activation:
            dnorm = dy * _activated(norm, self.options.post_activation)[1]
        g = dnorm * self.weight
        dvalues = rstd * (g - xhat * self.mean(g * xhat) - (self.mean(g) if self.options.centered else 0))
        dvalues = dvalues + given["dtotal"] if "dtotal" in given else dvalues
        terms = {"dresidual": dvalues, "dweight": dnorm * _rounded(xhat, self.steps.xhat), "dbias": dnorm}
        if "gate" in given:
            terms["dgate"] = (dvalues * x if self.options.gate_first else dy * norm) * self.slope
        return terms | {"dgain": dy * norm, "dshift": dy}
