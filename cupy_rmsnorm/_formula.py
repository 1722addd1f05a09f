"""The arithmetic in float64 NumPy: the specification, and what runs for arrays in host memory.

Results are left unrounded, except where a later step reads the rounded value.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._dtypes import FP8_LARGEST, converted, promoted, rounding_steps
from ._operands import OPERANDS, Role
from ._problem import Problem

Floats = NDArray[np.float64]
_FLOAT32 = np.finfo(np.float32)


def evaluate(problem: Problem, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Floats]:
    with np.errstate(all="ignore"):
        formula = _Formula(problem, inputs)
        found = formula.backward() if problem.backward else formula.forward()
    return {name: np.asarray(found[name]).reshape(problem[name].shape) for name in problem.results}


def _rounded(values: Floats, dtype: str | None) -> Floats:
    return values if dtype is None else converted(values, dtype).astype(np.float64)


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
        self.weight = self.given["weight"] + self.options.weight_offset if "weight" in self.given else 1.0
        self.xhat_dtype, self.product_dtype = rounding_steps(
            self.options.rounding, problem.normalised_dtype, problem.dtype("weight"), problem.out_dtype
        )
        self.before = self.after = np.float64(1)
        if "gate" in self.given:
            gate = self.given["gate"]
            sigmoid = 1 / (1 + np.exp(-gate))
            value, self.slope = sigmoid, sigmoid / (1 + np.exp(gate))
            if self.options.activation == "silu":
                value, self.slope = gate * sigmoid, sigmoid + gate * self.slope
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
        product = _rounded(xhat, self.xhat_dtype) * self.weight
        is_last_step = "bias" not in self.given and not self.options.gates_after
        if not (is_last_step and self.product_dtype == self.problem.out_dtype):
            product = _rounded(product, self.product_dtype)
        return product + self.given["bias"] if "bias" in self.given else product

    def forward(self) -> dict[str, Floats]:
        problem, found, values = self.problem, {}, self.given["x"]
        if "residual" in self.given:
            wide = promoted(promoted(problem["x"].dtype, problem["residual"].dtype), problem.accumulator)
            values = found["total"] = _rounded(
                _rounded(values + self.given["residual"], wide), problem.normalised_dtype
            )
        values = values * self.before
        if self.options.centered:
            unit = self.unit(values)
            found["mean"] = self.mean(values / unit) * unit
            values = values - found["mean"]
        unit = self.unit(values, self.options.eps**0.5)
        scaled_rstd = 1 / np.sqrt(self.mean(np.square(values / unit)) + self.options.eps / unit / unit)
        found["rstd"] = scaled_rstd / unit
        found["y"] = self.affine(values / unit * scaled_rstd) * self.after
        if self.options.fp8:
            found["y"], found["scale_out"] = self.quantize(_rounded(found["y"], problem.out_dtype), self.options.fp8)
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
            scale = np.where(largest == 0, 1, np.maximum(_rounded(largest / limit, "float32"), _FLOAT32.tiny))
        return np.clip(np.where(y == 0, y, y / scale), -limit, limit).reshape(shape), scale

    def backward(self) -> dict[str, Floats]:
        given, x, rstd = self.given, self.given["x"], self.given["rstd"]
        if "dy" not in given:
            zeros = {name: np.zeros(self.problem[name].shape) for name in self.problem.results}
            return zeros | {"dx": given["dtotal"], "dresidual": given["dtotal"]}
        xhat = (x * self.before - given.get("mean", 0.0)) * rstd
        daffine = given["dy"] * self.after
        g = daffine * self.weight
        dvalues = rstd * (g - xhat * self.mean(g * xhat) - (self.mean(g) if self.options.centered else 0))
        dvalues = dvalues + given["dtotal"] if "dtotal" in given else dvalues
        found = {"dx": dvalues * self.before, "dresidual": dvalues}
        if "gate" in given:
            found["dgate"] = (dvalues * x if self.options.gate_first else given["dy"] * self.affine(xhat)) * self.slope
        for name, terms in (("weight", daffine * _rounded(xhat, self.xhat_dtype)), ("bias", daffine)):
            if name in given:
                found[f"d{name}"] = terms.sum(tuple(axis for axis, n in enumerate(given[name].shape) if n == 1))
        return found
