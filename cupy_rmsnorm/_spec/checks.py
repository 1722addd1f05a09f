"""Checks a call's operands against each other, and works out its results. Sizes may be torch's symbolic integers."""

import math
from collections.abc import Mapping, Sequence
from typing import NoReturn

from .dtypes import FLOATS, accumulator
from .operands import OPERANDS, STEP_OF, Role, is_column_sum
from .options import Options
from .problem import Problem, axes_along_x
from .steps import STEPS
from .steps.residual import has_total
from .strides import Spec, dense, dense_like, is_one, same_steps

# A sum of more squares than this could overflow even after rescaling.
MAX_COLS = 2**32
# Each unfoldable axis costs every operand a stride in the kernel's 4 KB of arguments.
MAX_RANK = 24


def checked_problem(
    options: Options, given: Mapping[str, Spec], results: Sequence[str], labels: Mapping[str, str]
) -> Problem:
    """A name in both `given` and `results` is an array that the caller wants written.

    `labels` has the argument's name, for errors, wherever that is not the operand's.
    """
    if "dresidual" in results and "dx" in results and not options.dresidual_dtype:
        # Without an x_scale they hold the same values, so in one dtype they are one array: dx.
        like = given.get("branch") or given.get("dy") or given["x"]
        options = options._replace(dx_dtype=options.dx_dtype or like.dtype)
        if options.dx_dtype == given["x"].dtype and "x_scale" not in given and "dresidual" not in given:
            results = [name for name in results if name != "dresidual"]
    checker = Checker(options, given, labels)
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


class Checker:
    """The fused steps make their own checks through its public methods."""

    def __init__(self, options: Options, given: Mapping[str, Spec], labels: Mapping[str, str]) -> None:
        self.options, self.given, self.labels = options, given, labels
        self.shape = given["x"].shape
        self.axes = self._channel_axis(options.groups) if options.groups else self._reduced_axes()
        self.group_axes: tuple[int, ...] = ()
        self.row_shape = tuple(size for axis, size in enumerate(self.shape) if axis not in self.axes)
        if options.groups:
            self.row_shape = self.shape[0], options.groups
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

    def _channel_axis(self, groups: int) -> tuple[int]:
        rank, axis, x = len(self.shape), (self.options.axis or (1,))[0], f"{self.label('x')} of shape {self.shape}"
        if not 2 <= rank <= MAX_RANK:
            raise ValueError(f"{x} must have from 2 to {MAX_RANK} axes: samples, channels and any others")
        if not -rank < axis < rank or axis == 0:
            raise ValueError(f"channel_axis is {axis}; it must be an axis of {x}, but not the first, which is samples")
        if self.shape[axis] % groups or self.shape[axis] == 0:
            raise ValueError(
                f"{self.label('groups')} is {groups}; it must divide the {self.shape[axis]} channels of {x}"
            )
        return (axis % rank,)

    def _need_shape(self, name: str, shape: tuple[int, ...], hint: str = "") -> None:
        if self.given[name].shape != shape:
            how = (
                f"with channels on axis {self.axes[0]}" if self.options.groups else f"normalised over axes {self.axes}"
            )
            raise ValueError(
                f"{self.label(name)} has shape {self.given[name].shape}; {self.label('x')} of shape {self.shape}, "
                f"{how}, needs {shape}{hint}"
            )

    def need_dtype(self, name: str, allowed: Sequence[str], hint: str = "") -> None:
        if self.given[name].dtype not in allowed:
            needed = allowed[0] if len(allowed) == 1 else "one of " + ", ".join(allowed)
            raise TypeError(f"{self.label(name)} has dtype {self.given[name].dtype}; it must be {needed}{hint}")

    def need_with(self, name: str, needed: str) -> None:
        if name in self.given and needed not in self.given:
            raise ValueError(f"{self.label(name)} is given, but {self.label(needed)} is not")

    def refuse_together(self, name: str, other: str) -> NoReturn:
        raise ValueError(f"{self.label(name)} and {self.label(other)} are both given; no call takes the two together")

    def refuse_memory_efficient(self, name: str) -> None:
        if self.options.memory_efficient:
            raise ValueError(
                f"memory_efficient is True, but with {self.label(name)} the input cannot be recovered from y"
            )

    def check_combination(self) -> None:
        exclusive = [
            name for step in STEPS if step.is_exclusive and (name := step.brought_by(self.options, self.given))
        ]
        if len(exclusive) > 1:
            self.refuse_together(*exclusive[:2])
        if exclusive:
            self.refuse_memory_efficient(exclusive[0])
        if self.options.centered and (self.options.skips_norm or self.options.sums_squares or self.options.clamp):
            raise ValueError("centered is True; it cannot go with skips_norm, sums_squares or clamp")
        if self.options.clamp:
            self.refuse_memory_efficient("clamp")
        if self.options.groups:
            self._check_group_norm()
        for step in STEPS:
            step.check(self)

    def _check_group_norm(self) -> None:
        """Its kernels have a weight, a bias and an activation, and no other step."""
        options = self.options
        brought = [name for step in STEPS if (name := step.brought_by(options, self.given))]
        brought += [name for name in ("weight_offset", "memory_efficient", "skips_norm") if getattr(options, name)]
        for name in set(brought) - {"post_activation"}:
            self.refuse_together("groups", name)
        if options.rounding != "once" or not options.centered:
            raise ValueError("groups is given; a GroupNorm is centered, and rounds once")

    def check_input(self, name: str, spec: Spec) -> None:
        role = OPERANDS[name].role
        if role is Role.ELEMENTS:
            self.need_dtype(name, FLOATS)
            self._need_shape(name, self.shape)
        elif role is Role.PARAMETER:
            self.need_dtype(name, FLOATS)
            self._check_parameter(name, spec)
        elif role is Role.STATISTIC:
            # y's dtype does not say what the statistics were computed in.
            wide = FLOATS[2:] if self.options.memory_efficient else [accumulator(self._normalised_dtype())]
            self.need_dtype(name, wide)
            self._need_shape(name, self.row_shape)
        else:
            STEP_OF[name].check_input(self, name)

    def _check_parameter(self, name: str, spec: Spec) -> None:
        reduced = tuple(self.shape[axis] for axis in self.axes)
        if self.options.groups:
            return self._need_shape(name, reduced)
        hint = ", or a higher rank that broadcasts against it and is whole along those axes"
        if not len(self.axes) < len(spec.shape) <= len(self.shape):
            return self._need_shape(name, reduced, hint)
        sizes = (1,) * (len(self.shape) - len(spec.shape)) + spec.shape
        varying = tuple(axis for axis, n in enumerate(sizes) if axis not in self.axes and not is_one(n))
        if any(sizes[axis] != self.shape[axis] for axis in (*self.axes, *varying)):
            return self._need_shape(name, reduced, hint)
        self.group_axes = tuple(sorted({*self.group_axes, *varying}))

    def check_output(self, name: str, spec: Spec) -> None:
        needed = self.result(name)
        self._need_shape(name, needed.shape)
        if name == "y" and self.options.fp8:
            self.need_dtype(name, [needed.dtype, "uint8"])
        else:
            option = next((source for source in OPERANDS[name].dtype if source in Options._fields), None)
            self.need_dtype(name, [needed.dtype], f" ({option} chooses another)" if option else "")
        if is_column_sum(name) and 0 not in spec.shape and not same_steps(spec, needed):
            raise ValueError(f"{self.label(name)} has strides {spec.strides}; it must be dense, with {needed.strides}")
        reach = 1
        for stride, size in sorted((abs(s), n) for n, s in zip(*spec[:2], strict=True) if n != 1):
            if stride < reach and 0 not in spec.shape:
                raise ValueError(f"{self.label(name)} has strides {spec.strides}, so its elements may share memory")
            reach += stride * (size - 1)

    def _dtype(self, name: str) -> str:
        """Of a result."""
        for source in OPERANDS[name].dtype:
            if dtype := self.given[source].dtype if source in self.given else getattr(self.options, source, None):
                return dtype
        raise TypeError(f"{self.label(name)} is asked for, but {OPERANDS[name].dtype[-1]} is not given")

    def _normalised_dtype(self) -> str:
        return self._dtype("total") if has_total(self.options, self.given) else self.given["x"].dtype

    def result(self, name: str) -> Spec:
        operand = OPERANDS[name]
        if operand.role is Role.STATISTIC:
            return dense(self.row_shape, accumulator(self._normalised_dtype()))
        if operand.role is Role.SCALES:
            return STEP_OF[name].result(self, name)
        dtype, like = self._dtype(name), self.given.get(operand.gradient_of or "x", self.given["x"])
        if order := self.options.order_of(name, len(like.shape)):
            return dense(like.shape, dtype, order)
        if operand.role is Role.ELEMENTS:
            return dense_like(like, dtype)
        # The kernels write a parameter's gradient group by group.
        axes = axes_along_x(name, len(like.shape), self.axes, len(self.shape))
        return dense_like(dense(like.shape, dtype, sorted(range(len(axes)), key=lambda i: axes[i] in self.axes)), dtype)
