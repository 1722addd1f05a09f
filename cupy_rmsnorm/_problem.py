"""A call's shapes, dtypes and options, checked once. Sizes may be torch's symbolic integers."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

from ._dtypes import FLOATS, accumulator
from ._operands import BACKWARD_RESULTS, OPERANDS, Role, Spec, dense, dense_like
from ._options import Options

# A sum of more squares than this could overflow even after rescaling.
MAX_COLS = 2**32
# Each unfoldable axis costs every operand a stride in the kernel's 4 KB of arguments.
MAX_RANK = 24


@dataclasses.dataclass(frozen=True)
class Problem:
    options: Options
    axes: tuple[int, ...]  # reduced, ascending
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
        return self.results[0] in BACKWARD_RESULTS

    def dtype(self, name: str) -> str | None:
        return self[name].dtype if name in self else None

    @property
    def normalised_dtype(self) -> str:
        return self.dtype("total") or self["x"].dtype

    @property
    def out_dtype(self) -> str:
        """y's dtype, before any quantisation."""
        return self.options.out_dtype or self.dtype("dy") or self["x"].dtype

    @property
    def accumulator(self) -> str:
        return self.dtype("rstd") or accumulator(self.normalised_dtype)

    def along_x(self, name: str) -> Spec:
        """A parameter, or its gradient, with an axis for each of x's."""
        return _along_x(self[name], self.axes, len(self["x"].shape))


def describe(options: Options, given: Mapping[str, Spec], results: Sequence[str], labels: Mapping[str, str]) -> Problem:
    """Check a call. A name in both `given` and `results` is an array that the caller wants written.

    `labels` has the argument's name, for errors, wherever that is not the operand's.
    """
    if "dresidual" in results and "dx" in results:
        # They hold the same values, so in one dtype they are one array: dx.
        options = options._replace(dx_dtype=options.dx_dtype or given.get("dy", given["x"]).dtype)
        if options.dx_dtype == (options.residual_dtype or given["x"].dtype):
            results = [name for name in results if name != "dresidual"]
    checker = _Checker(options, given, labels)
    checker.check_combination()
    for name, spec in given.items():
        if name not in results:
            checker.check_input(name, spec)
    fresh = []
    for name in results:
        if name in given:
            checker.check_output(name, given[name])
        else:
            fresh.append((name, checker.result(name)))
    return Problem(options, checker.axes, checker.group_axes, (*given.items(), *fresh), len(given), tuple(results))


def _parameter_axes(rank: int, axes: tuple[int, ...], x_rank: int) -> Sequence[int]:
    return axes if rank == len(axes) else range(x_rank - rank, x_rank)


def _along_x(spec: Spec, axes: tuple[int, ...], x_rank: int) -> Spec:
    shape, strides = [1] * x_rank, [0] * x_rank
    for axis, size, stride in zip(_parameter_axes(len(spec.shape), axes, x_rank), *spec[:2], strict=True):
        shape[axis], strides[axis] = size, 0 if size == 1 else stride
    return Spec(tuple(shape), tuple(strides), spec.dtype)


class _Checker:
    def __init__(self, options: Options, given: Mapping[str, Spec], labels: Mapping[str, str]) -> None:
        self.options, self.given, self.labels = options, given, labels
        self.shape = given["x"].shape
        self.axes = self._reduced_axes()
        self.group_axes: tuple[int, ...] = ()
        self.row_shape = tuple(size for axis, size in enumerate(self.shape) if axis not in self.axes)
        self.cols = math.prod(self.shape[axis] for axis in self.axes)
        if isinstance(self.cols, int) and self.cols > MAX_COLS:
            raise ValueError(f"{self.label('x')} has rows of {self.cols} elements; the limit is {MAX_COLS}")

    def label(self, name: str) -> str:
        return self.labels.get(name, name)

    def _reduced_axes(self) -> tuple[int, ...]:
        rank, axis = len(self.shape), self.options.axis
        if rank > MAX_RANK:
            raise ValueError(f"{self.label('x')} has {rank} axes; the limit is {MAX_RANK}")
        if axis is None:
            return tuple(range(rank))
        shown = axis[0] if len(axis) == 1 else axis
        if not all(-rank <= a < rank for a in axis):
            raise ValueError(f"axis is {shown}, out of range for {self.label('x')} of shape {self.shape}")
        axes = tuple(sorted({a % rank for a in axis}))
        if len(axes) < len(axis):
            raise ValueError(f"axis is {shown}, which names an axis twice")
        return axes

    def _need_shape(self, name: str, shape: tuple[int, ...], hint: str = "") -> None:
        if self.given[name].shape != shape:
            raise ValueError(
                f"{self.label(name)} has shape {self.given[name].shape}; {self.label('x')} of shape {self.shape}, "
                f"normalised over axes {self.axes}, needs {shape}{hint}"
            )

    def _need_dtype(self, name: str, allowed: Sequence[str], hint: str = "") -> None:
        if self.given[name].dtype not in allowed:
            needed = allowed[0] if len(allowed) == 1 else "one of " + ", ".join(allowed)
            raise TypeError(f"{self.label(name)} has dtype {self.given[name].dtype}; it must be {needed}{hint}")

    def check_input(self, name: str, spec: Spec) -> None:
        role = OPERANDS[name].role
        if role is Role.SCALE:
            self._need_dtype(name, ["float32"])
            if math.prod(spec.shape) != 1:
                raise ValueError(f"scale has shape {spec.shape}; it must have one element")
        elif role is Role.STATISTIC:
            # y's dtype does not say what the statistics were computed in.
            self._need_dtype(name, FLOATS[2:] if self.options.from_output else [accumulator(self._normalised_dtype())])
            self._need_shape(name, self.row_shape)
        else:
            self._need_dtype(name, FLOATS)
            if role is Role.ELEMENTS:
                self._need_shape(name, self.shape)
            else:
                self._check_parameter(name, spec)

    def _check_parameter(self, name: str, spec: Spec) -> None:
        reduced = tuple(self.shape[axis] for axis in self.axes)
        hint = ", or a higher rank that broadcasts against it and is whole along those axes"
        if not len(self.axes) < len(spec.shape) <= len(self.shape):
            return self._need_shape(name, reduced, hint)
        sizes = _along_x(spec, self.axes, len(self.shape)).shape
        if any(n != self.shape[axis] and (axis in self.axes or n != 1) for axis, n in enumerate(sizes)):
            return self._need_shape(name, reduced, hint)
        varying = tuple(axis for axis, n in enumerate(sizes) if n != 1 and axis not in self.axes)
        if varying and self.group_axes and varying != self.group_axes:
            raise ValueError(
                f"{self.label('weight')} has shape {self.given['weight'].shape} and {self.label('bias')} has shape "
                f"{self.given['bias'].shape}; if both vary along axes that are not reduced, those must be the same"
            )
        self.group_axes = self.group_axes or varying

    def check_combination(self) -> None:
        block_size = self.options.block_size
        if "total" in self.given and "residual" not in self.given:
            raise ValueError("residual_out is given, but residual is not")
        if "scale" in self.given and block_size:
            raise ValueError(f"block_size is {block_size}, but scale is given; pass only one of them")
        if "scale" in self.given and "scale_out" in self.given:
            raise ValueError("scale_out is given, but so is scale, and then no scales are computed")
        if block_size and (len(self.axes) != 1 or self.cols % block_size):
            raise ValueError(
                f"block_size is {block_size}; it must divide a single reduced axis, and {self.label('x')} of shape "
                f"{self.shape} is normalised over axes {self.axes}"
            )

    def check_output(self, name: str, spec: Spec) -> None:
        needed = self.result(name)
        self._need_shape(name, needed.shape)
        if name == "y" and self.options.fp8:
            self._need_dtype(name, [needed.dtype, "uint8"])
        else:
            option = {"y": "out_dtype", "total": "residual_dtype"}.get(name)
            self._need_dtype(name, [needed.dtype], f" ({option} chooses another)" if option else "")
        reach = 1
        for stride, size in sorted((abs(s), n) for n, s in zip(*spec[:2], strict=True) if n != 1):
            if stride < reach and 0 not in spec.shape:
                raise ValueError(f"{self.label(name)} has strides {spec.strides}, so its elements may share memory")
            reach += stride * (size - 1)

    def _normalised_dtype(self) -> str:
        if "residual" in self.given:
            return self.options.residual_dtype or self.given["residual"].dtype
        return self.given["x"].dtype

    def result(self, name: str) -> Spec:
        options, x = self.options, self.given["x"]
        role, source = OPERANDS[name]
        if role is Role.STATISTIC:
            return dense(self.row_shape, accumulator(self._normalised_dtype()))
        if role is Role.SCALE:
            return self._scales()
        if source is None:
            dtype = {
                "y": options.fp8 or options.out_dtype,
                "total": self._normalised_dtype(),
                "dx": options.dx_dtype,
                "dresidual": options.residual_dtype,
            }[name]
            return dense_like(x, dtype or x.dtype)
        spec = self.given[source]
        if role is Role.ELEMENTS:
            return dense_like(spec, spec.dtype)
        # The kernels write a parameter's gradient group by group.
        axes = _parameter_axes(len(spec.shape), self.axes, len(self.shape))
        order = sorted(range(len(axes)), key=lambda i: axes[i] in self.axes)
        return dense_like(dense(spec.shape, spec.dtype, order), spec.dtype)

    def _scales(self) -> Spec:
        block_size = self.options.block_size
        shape = [1 if axis in self.axes else size for axis, size in enumerate(self.shape)]
        if not block_size:
            return dense(shape, "float32")
        shape[self.axes[0]] = self.cols // block_size
        return dense(shape, "float32", sorted(range(len(shape)), key=lambda axis: axis not in self.axes))
