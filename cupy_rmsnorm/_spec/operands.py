"""The table of operands. Checks, allocation, kernel arguments, autograd, vmap and sharding all follow it."""

import enum
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from .options import Options


class Role(enum.Enum):
    ELEMENTS = "x's shape, streamed through registers a row at a time"
    PARAMETER = "along the reduced axes and perhaps others, resident in registers"
    TABLE = "cosines or sines along part of x's last axis, and perhaps along others"
    STATISTIC = "one value a row"
    SCALES = "FP8 scales for each row, or each block of it"
    SCALAR = "one float32 value"


Condition = Callable[[Options, Collection[str]], object]  # of the options and the names of forward's inputs


def _always(options: Options, given: Collection[str]) -> bool:
    return True


def _recomputes_norm(options: Options, names: Collection[str]) -> object:
    return options.memory_efficient or options.gates_after or options.post_activation or "dgain" in names


class Operand(NamedTuple):
    role: Role
    # Of a result: the options, then the operands, of which the first that is there gives its dtype.
    dtype: tuple[str, ...] = ()
    # Of a forward result: when a call has it. A statistic is returned only for backward's sake.
    returned: Condition | None = None
    # Of a backward result: whose gradient it is, and whose shape and stride order it takes if that is an operand.
    gradient_of: str | None = None
    # When backward takes it, besides what was normalised.
    saved: Condition | None = None
    # When backward reads its values. Otherwise it only gives a gradient its shape.
    read: Condition = _always
    saved_from: str | None = None  # forward's name for it, if not its own
    argument: str | None = None  # what the public functions call it, if not by its own name


OPERANDS = {
    "x": Operand(Role.ELEMENTS, read=lambda options, _: not options.skips_norm),
    "residual": Operand(Role.ELEMENTS),
    "y": Operand(Role.ELEMENTS, ("fp8_dtype", "out_dtype", "x"), _always, argument="out"),
    "total": Operand(
        Role.ELEMENTS, ("residual_dtype", "residual"), lambda _, given: "residual" in given, argument="residual_out"
    ),
    "normalized": Operand(
        Role.ELEMENTS, ("out_dtype", "x"), lambda _, given: "normalized" in given, argument="normalized_out"
    ),
    "rstd": Operand(Role.STATISTIC, returned=lambda options, _: not options.fp8, saved=_always),
    "mean": Operand(
        Role.STATISTIC,
        returned=lambda options, _: options.centered and not options.fp8,
        saved=lambda options, _: not options.memory_efficient,
    ),
    "scale_out": Operand(Role.SCALES, returned=lambda options, given: options.fp8 and "scale" not in given),
    "amax": Operand(Role.SCALES),  # beside a given scale, each row's largest finite magnitude
    "weight": Operand(Role.PARAMETER, saved=_always),
    "bias": Operand(Role.PARAMETER, saved=_always, read=_recomputes_norm),
    "gate": Operand(Role.ELEMENTS, saved=_always),
    "cos": Operand(Role.TABLE, saved=_always),
    "sin": Operand(Role.TABLE, saved=_always),
    "gain": Operand(Role.PARAMETER, saved=_always, argument="scale"),  # the modulation's; "scale" is FP8's
    "shift": Operand(Role.PARAMETER, saved=_always, read=lambda options, _: False),
    "x_scale": Operand(Role.PARAMETER, saved=_always),
    # Where backward's x is the total, this is the x that was added to the residual.
    "branch": Operand(
        Role.ELEMENTS,
        saved=lambda _, given: "x_scale" in given,
        read=lambda _, names: "dx_scale" in names,
        saved_from="x",
    ),
    "scale": Operand(Role.SCALAR),
    "dy": Operand(Role.ELEMENTS),
    "dtotal": Operand(Role.ELEMENTS),
    "dx": Operand(Role.ELEMENTS, ("dx_dtype", "x"), gradient_of="x"),
    "dresidual": Operand(Role.ELEMENTS, ("dresidual_dtype", "x"), gradient_of="residual"),
    "dgate": Operand(Role.ELEMENTS, ("gate",), gradient_of="gate"),
    "dweight": Operand(Role.PARAMETER, ("weight",), gradient_of="weight"),
    "dbias": Operand(Role.PARAMETER, ("bias",), gradient_of="bias"),
    "dgain": Operand(Role.PARAMETER, ("gain",), gradient_of="gain", argument="dscale"),
    "dshift": Operand(Role.PARAMETER, ("shift",), gradient_of="shift"),
    "dx_scale": Operand(Role.PARAMETER, ("x_scale",), gradient_of="x_scale"),
}
ARGUMENTS = {name: operand.argument for name, operand in OPERANDS.items() if operand.argument}


def is_backward(results: Collection[str]) -> bool:
    return any(OPERANDS[name].gradient_of for name in results)


def is_column_sum(name: str) -> bool:
    """Whether it is a gradient that is summed down the rows."""
    return OPERANDS[name].role is Role.PARAMETER and OPERANDS[name].gradient_of is not None


# What kernels hand to each other.
SCRATCH = ["span_sums", "row_sums", "refinement", "source", "target"]
SCRATCH += [f"{name}_partials" for name in OPERANDS if is_column_sum(name)]


def forward_results(options: Options, given: Collection[str], statistics: bool = False) -> tuple[str, ...]:
    return tuple(
        name
        for name, operand in OPERANDS.items()
        if operand.returned and operand.returned(options, given) and (statistics or operand.role is not Role.STATISTIC)
    )


def gradient_names(
    options: Options, inputs: Sequence[str], needs: Sequence[bool], given: Collection[str]
) -> list[str | None]:
    """For each of these inputs of a forward call with `given`, the result that is its gradient if it needs one."""
    is_shared = options.dresidual_dtype == options.dx_dtype and "x_scale" not in given
    shared = {"residual": "dx"} if is_shared else {}
    return [shared.get(name, f"d{name}") if need else None for name, need in zip(inputs, needs, strict=True)]


def saved_for_backward(options: Options, given: Collection[str]) -> dict[str, str]:
    """Backward's name for each of forward's inputs and results that it takes, and forward's own."""
    there = (*given, *forward_results(options, given, statistics=True))
    others = {
        name: each.saved_from or name for name, each in OPERANDS.items() if each.saved and each.saved(options, given)
    }
    normalised = "y" if options.memory_efficient or options.skips_norm else "total" if "residual" in given else "x"
    return {"x": normalised} | {name: source for name, source in others.items() if source in there}
