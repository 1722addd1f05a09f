"""The table of operands. Checks, allocation, kernel arguments, autograd, vmap and sharding all follow it.

The norm's own stand here, and each fused step adds its own.
"""

from collections.abc import Collection, Sequence

from .options import Options
from .roles import Operand, Role, always
from .steps import STEPS, steps_in
from .steps.residual import Residual, has_total


def _rereads_norm(options: Options, names: Collection[str]) -> bool:
    return options.memory_efficient or any(step.rereads_norm(options, names) for step in steps_in(options, names))


OPERANDS = {
    "x": Operand(Role.ELEMENTS, read=lambda options, names: not options.skips_norm or "dweight" in names),
    "y": Operand(Role.ELEMENTS, ("fp8_dtype", "out_dtype", "x"), returned=always, argument="out"),
    "rstd": Operand(Role.STATISTIC, returned=lambda options, _: not options.fp8, saved=always),
    "mean": Operand(
        Role.STATISTIC,
        returned=lambda options, _: options.centered and not options.fp8,
        saved=lambda options, _: not options.memory_efficient,
    ),
    "weight": Operand(Role.PARAMETER, saved=always),
    "bias": Operand(Role.PARAMETER, saved=always, read=_rereads_norm),
    "dy": Operand(Role.ELEMENTS),
    "dx": Operand(Role.ELEMENTS, ("dx_dtype", "x"), gradient_of="x"),
    "dweight": Operand(Role.PARAMETER, ("weight",), gradient_of="weight"),
    "dbias": Operand(Role.PARAMETER, ("bias",), gradient_of="bias"),
    **{name: operand for step in STEPS for name, operand in step.operands.items()},
}
STEP_OF = {name: step for step in STEPS for name in step.operands}
ARGUMENTS = {name: operand.argument for name, operand in OPERANDS.items() if operand.argument}


def through_total(gradients: Sequence[str]) -> list[str]:
    """Those of them that the total's gradient reaches, where y has none."""
    return [name for name in gradients if name == "dx" or name in Residual.operands]


def is_backward(results: Collection[str]) -> bool:
    return any(OPERANDS[name].gradient_of for name in results)


def is_column_sum(name: str) -> bool:
    """Whether it is a gradient that is summed down the rows."""
    return OPERANDS[name].role is Role.PARAMETER and OPERANDS[name].gradient_of is not None


# What kernels hand to each other.
SCRATCH = ["span_sums", "row_sums", "refinement", "source", "target"]
SCRATCH += [f"{name}_partials" for name in OPERANDS if is_column_sum(name)]


def forward_results(options: Options, given: Collection[str], statistics: bool = False) -> tuple[str, ...]:
    """Any statistics come last."""
    names = [name for name, operand in OPERANDS.items() if operand.returned(options, given)]
    others = [name for name in names if OPERANDS[name].role is not Role.STATISTIC]
    return (*others, *(name for name in names if name not in others)) if statistics else tuple(others)


def gradient_names(
    options: Options, inputs: Sequence[str], needs: Sequence[bool], given: Collection[str]
) -> list[str | None]:
    """For each of these inputs of a forward call with `given`, the result that is its gradient if it needs one."""
    is_shared = options.dresidual_dtype == options.dx_dtype and "x_scale" not in given
    shared = {"x1": "dx", "residual": "dx" if is_shared else "dresidual"}
    return [shared.get(name, f"d{name}") if need else None for name, need in zip(inputs, needs, strict=True)]


def saved_for_backward(options: Options, given: Collection[str]) -> dict[str, str]:
    """Backward's name for each of forward's inputs and results that it takes, and forward's own."""
    there = (*given, *forward_results(options, given, statistics=True))
    others = {name: each.saved_from or name for name, each in OPERANDS.items() if each.saved(options, given)}
    # Without a norm or a weight backward needs only a shape, and the next layer is likely to keep y anyway.
    keeps_y = options.memory_efficient or (options.skips_norm and "weight" not in given)
    normalised = "y" if keeps_y else "total" if has_total(options, given) else "x"
    return {"x": normalised} | {name: source for name, source in others.items() if source in there}
