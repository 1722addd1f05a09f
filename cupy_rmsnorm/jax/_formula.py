"""The arithmetic in jax.numpy: for devices without kernels, and for higher derivatives. JAX derives its backward."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._spec.dtypes import FP8_LARGEST
from .._spec.operands import OPERANDS, Role
from .._spec.problem import Problem

Arrays = Mapping[str, Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(values: Array, dtype: str | None) -> Array:
    """The barrier keeps XLA from dropping the two casts."""
    return values if dtype is None else lax.optimization_barrier(values.astype(dtype)).astype(values.dtype)  # type: ignore[no-any-return]


@_rounded.defjvp
def _unrounded_tangent(dtype: str | None, primals: Any, tangents: Any) -> Any:
    return _rounded(*primals, dtype), tangents[0]


class Formula:
    """Its methods take operands by name, as `widened` gives them. Going backward, x is what was normalised."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.options, self.axes, self.steps = problem, problem.options, problem.axes, problem.roundings

    def widened(self, arrays: Arrays) -> dict[str, Array]:
        """In the dtype of the sums, and ready to broadcast against x."""
        found = {name: array.astype(self.problem.accumulator) for name, array in arrays.items()}
        for name, array in found.items():
            if name in self.problem and OPERANDS[name].role in (Role.PARAMETER, Role.STATISTIC):
                found[name] = array.reshape(self.problem.along_x(name).shape)
        return found

    def _activated(self, gate: Array) -> Array:
        return jax.nn.silu(gate) if self.options.activation == "silu" else jax.nn.sigmoid(gate)  # type: ignore[no-any-return]

    def values(self, given: Arrays) -> Array:
        return given["x"] * self._activated(given["gate"]) if self.options.gate_first else given["x"]

    def _unit(self, values: Array, least: float = 0.0) -> Array:
        """A power of two near each row's largest magnitude, so that scaled squares stay in range."""
        largest = lax.stop_gradient(jnp.max(jnp.abs(values), self.axes, keepdims=True, initial=least))
        most = jnp.finfo(values.dtype).maxexp - 8
        return jnp.ldexp(jnp.ones_like(largest), jnp.clip(jnp.frexp(largest)[1], -most, most))

    def normalised(self, values: Array) -> tuple[Array, dict[str, Array]]:
        """xhat and the statistics."""
        statistics, eps = {}, self.problem.eps
        if self.options.centered:
            unit = self._unit(values)
            rough = jnp.mean(values / unit, self.axes, keepdims=True) * unit
            missed = jnp.mean((values - rough) / unit, self.axes, keepdims=True) * unit  # by the mean's own rounding
            statistics["mean"], values = rough + missed, values - rough - missed
        unit = self._unit(values, eps**0.5)
        scaled = values / unit
        rstd = lax.rsqrt(jnp.mean(scaled * scaled, self.axes, keepdims=True) + jnp.square(eps**0.5 / unit))
        return scaled * rstd, statistics | {"rstd": rstd / unit}

    def from_xhat(self, xhat: Array, given: Arrays) -> Array:
        steps, y = self.steps, _rounded(xhat, self.steps.xhat)
        if "weight" in given:
            y = _rounded(y * (given["weight"] + self.options.weight_offset), steps.product)
        y = _rounded(y + given["bias"] if "bias" in given else y, steps.norm)
        if "cos" in given:
            return self._rotated(y, given["cos"], given["sin"])
        if self.options.post_activation or self.options.gates_after:
            return jax.nn.silu(y) if self.options.post_activation else y * self._activated(given["gate"])  # type: ignore[no-any-return]
        if "gain" in given:
            y = _rounded(y * _rounded(1 + given["gain"], steps.factor), steps.gained)
        return _rounded(y + given["shift"], steps.shifted) if "shift" in given else y

    def y(self, given: Arrays) -> Array:
        return self.from_xhat(self.normalised(self.values(given))[0], given)

    def _rotated(self, y: Array, cos: Array, sin: Array) -> Array:
        cols, steps = self.problem.rotary_dim, self.steps
        own, pair_axis = y[..., :cols], -1 if self.options.interleaved else -2

        def joined(first: Array, second: Array) -> Array:
            return jnp.stack([first, second], pair_axis).reshape(*first.shape[:-1], cols)

        cos, sin = (table if table.shape[-1] == cols else joined(table, table) for table in (cos, sin))
        a, b = (own[..., ::2], own[..., 1::2]) if self.options.interleaved else jnp.split(own, 2, -1)
        turned = _rounded(own * cos, steps.cos) + _rounded(joined(-b, a) * sin, steps.sin)
        return jnp.concatenate([_rounded(turned, steps.rotated), y[..., cols:]], -1)

    def results(self, arrays: Arrays) -> list[Array]:
        found = self._backward(self.widened(arrays)) if self.problem.backward else self._forward(arrays)
        specs = {name: self.problem[name] for name in self.problem.results}
        return [found[name].reshape(spec.shape).astype(spec.dtype) for name, spec in specs.items()]

    def _forward(self, arrays: Arrays) -> dict[str, Array]:
        given, found = self.widened(arrays), {}
        if "residual" in given:
            branch = _rounded(given["x"] * given["x_scale"], self.steps.branch) if "x_scale" in given else arrays["x"]
            wide = jnp.result_type(self.problem.accumulator, branch, arrays["residual"])
            found["total"] = _rounded(branch.astype(wide) + arrays["residual"], self.problem.normalised_dtype)
            given["x"] = found["total"].astype(self.problem.accumulator)
        xhat, statistics = self.normalised(self.values(given))
        found |= statistics | {"y": self.from_xhat(xhat, given)}
        return found | self._quantized(found["y"], given) if self.options.fp8 else found

    def _quantized(self, exact: Array, given: Arrays) -> dict[str, Array]:
        # An infinity would saturate, so it becomes NaN. A finite y that overflows its dtype still saturates.
        y = jnp.where(jnp.isfinite(exact), _rounded(exact, self.problem.out_dtype), jnp.nan).astype(jnp.float32)
        axes, limit, info = self.axes, FP8_LARGEST[self.problem["y"].dtype], jnp.finfo(jnp.float32)
        if size := self.options.block_size:
            y, axes = y.reshape(*y.shape[: axes[0]], -1, size, *y.shape[axes[0] + 1 :]), (axes[0] + 1,)
        if "scale" in given:
            scale = given["scale"].reshape(()).astype(jnp.float32)
        else:
            largest = jnp.max(jnp.nan_to_num(jnp.abs(y)), axes, keepdims=True, initial=0)
            # Either limit is 0.875 times a power of two.
            mantissa, exponent = jnp.frexp(largest)
            power = jnp.ldexp(jnp.float32(0.875 / limit), exponent + (mantissa > 0.875))
            scale = jnp.where(
                largest == 0, 1, jnp.maximum(power if self.options.power_of_two else largest / limit, info.tiny)
            )
        return {"y": jnp.clip(jnp.where(y == 0, y, y / scale), -limit, limit), "scale_out": scale}

    def _backward(self, given: Arrays) -> dict[str, Array]:
        (gradients,) = jax.vjp(self.y, dict(given))[1](given["dy"])
        found = {f"d{name}": gradient for name, gradient in gradients.items()}
        found["dx"] = found["dresidual"] = dtotal = found["dx"] + given.get("dtotal", 0)
        if "x_scale" in given:
            found["dx_scale"], found["dx"] = jax.vjp(jnp.multiply, given["x_scale"], given["branch"])[1](dtotal)
        return found
