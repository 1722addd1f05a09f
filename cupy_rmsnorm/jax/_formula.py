"""The formula in jax.numpy: for devices without kernels, and for higher derivatives. JAX derives its backward."""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._spec.formula import Formula
from .._spec.operands import OPERANDS, Role
from .._spec.problem import Problem
from .._spec.steps.residual import Residual

Arrays = Mapping[str, Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(values: Array, dtype: str) -> Array:
    """The barrier keeps XLA from dropping the two casts."""
    return lax.optimization_barrier(values.astype(dtype)).astype(values.dtype)  # type: ignore[no-any-return]


@_rounded.defjvp
def _unrounded_tangent(dtype: str, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _rounded(*primals, dtype), tangents[0]


class JaxFormula(Formula[Array]):  # type: ignore[type-var]
    """The operands may have been widened already. The problem has their own dtypes."""

    def __init__(self, problem: Problem, arrays: Arrays) -> None:
        dtypes = {name: spec.dtype for name, spec in problem.operands[: problem.given]}
        super().__init__(problem.options, arrays, dtypes, problem.axes)
        self.problem = problem

    def aligned(self, name: str, array: Array, dtype: str | None = None) -> Array:
        """What `operand` does, for an operand's tangent too."""
        if self.options.groups and OPERANDS[name].role is Role.STATISTIC:
            array = self.for_each_channel(array)
        elif name in self.problem and OPERANDS[name].role in (Role.PARAMETER, Role.STATISTIC):
            array = array.reshape(self.problem.along_x(name).shape)
        return array.astype(dtype or self.accumulator)

    def widened(self) -> dict[str, Array]:
        """Every operand, so that a derivative with respect to one is not rounded."""
        return {name: self.operand(name) for name in self.operands}

    # ---- What the formula needs of a library.

    def operand(self, name: str, dtype: str | None = None) -> Array:
        return self.aligned(name, self.operands[name], dtype)

    def converted(self, values: Array, dtype: str) -> Array:
        return values.astype(dtype)

    def rounded_to(self, values: Array, dtype: str) -> Array:
        return _rounded(values, dtype)

    def stored(self, values: Array, dtype: str) -> Array:
        return _rounded(values, dtype)

    def mean_along(self, values: Array, axes: tuple[int, ...]) -> Array:
        return jnp.mean(values, axes, keepdims=True)

    def repeated(self, values: Array, count: int, axis: int) -> Array:
        return jnp.repeat(values, count, axis)

    def unit_along(self, values: Array, axes: tuple[int, ...]) -> Array:
        largest = lax.stop_gradient(jnp.max(jnp.abs(values), axes, keepdims=True, initial=self.least_root))
        most = jnp.finfo(values.dtype).maxexp - 8
        return jnp.ldexp(jnp.ones_like(largest), jnp.clip(jnp.frexp(largest)[1], -most, most))

    def inverse_root(self, mean_square: Array, unit: Array | None) -> Array:
        """XLA would turn two divisions by the unit into one by its square, which may overflow."""
        return lax.rsqrt(mean_square + (self.eps if unit is None else jnp.square(self.eps**0.5 / unit)))

    def curve(self, values: Array, name: str | None) -> Array:
        return jax.nn.silu(values) if name == "silu" else jax.nn.sigmoid(values)  # type: ignore[no-any-return]

    def ones_like(self, values: Array) -> Array:
        return jnp.ones_like(values)

    def stack(self, arrays: Sequence[Array], axis: int) -> Array:
        return jnp.stack(arrays, axis)

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        return jnp.concatenate(arrays, -1)

    def where(self, condition: object, chosen: Array | float, otherwise: Array) -> Array:
        return jnp.where(jnp.asarray(condition), chosen, otherwise)

    def clip(self, values: Array, least: float, most: float | None = None) -> Array:
        return jnp.clip(values, least, most)

    def padded(self, matrix: Array, rows: int, cols: int) -> Array:
        return jnp.pad(matrix, ((0, rows), (0, cols)))

    def largest(self, values: Array, axes: tuple[int, ...], counts_all: bool = False) -> Array:
        largest = jnp.max(jnp.abs(values if counts_all else jnp.nan_to_num(values)), axes, keepdims=True, initial=0)
        # XLA's maximum on a CPU may drop a NaN.
        return jnp.where(jnp.isnan(values).any(axes, keepdims=True), jnp.nan, largest) if counts_all else largest

    def exponent_above(self, largest: Array, limit: float) -> Array:
        (mantissa, exponent), (most, limits_exponent) = jnp.frexp(largest), math.frexp(limit)
        return (exponent + (mantissa > most) - limits_exponent).astype("float32")

    def power_of_two(self, exponent: Array) -> Array:
        return jnp.ldexp(jnp.float32(1), exponent.astype("int32"))

    # ---- Results, in their own shapes and dtypes.

    def y(self, operands: Arrays) -> Array:
        """As a function of the operands, for JAX to derive."""
        formula = JaxFormula(self.problem, operands)
        return formula.y_from(formula.normalised(formula.values())[0])

    def results(self) -> list[Array]:
        found = self._gradients() if self.problem.backward else self.forward()
        specs = {name: self.problem[name] for name in self.problem.results}
        return [found[name].reshape(spec.shape).astype(spec.dtype) for name, spec in specs.items()]

    def _gradients(self) -> dict[str, Array]:
        (gradients,) = jax.vjp(self.y, self.widened())[1](self.dy())
        found = {f"d{name}": gradient for name, gradient in gradients.items()}
        # Backward's x is the total, so JAX has not seen the add.
        add, dtotal = Residual(), found["dx"] + self.operand("dtotal") if "dtotal" in self else found["dx"]
        found["dx"] = add.before_norm_backward(self, dtotal)
        for name in add.operands.keys() & self.problem.results:
            shape = self.problem.along_x(name).shape
            summed = tuple(axis for axis, size in enumerate(shape) if size != dtotal.shape[axis])
            found[name] = add.gradient(self, name, dtotal, None).sum(summed)
        return found
