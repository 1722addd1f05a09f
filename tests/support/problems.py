"""Problems to plan, made without any array."""

import os

from cupy_rmsnorm._spec.checks import checked_problem
from cupy_rmsnorm._spec.curves import checked_glu
from cupy_rmsnorm._spec.dtypes import accumulator
from cupy_rmsnorm._spec.options import Options
from cupy_rmsnorm._spec.projection import Projection, checked_projection, named_operands
from cupy_rmsnorm._spec.strides import dense


def problem(
    shape,
    backward=False,
    operation="plain",
    dtype="bfloat16",
    weight_shape=None,
    bias_shape=None,
    axis=-1,
    neighbours=(),
    **options,
):
    """`neighbours` has more operands' shapes, or their specs, by name; a weight of None takes that away."""
    axes = tuple(each % len(shape) for each in (axis if isinstance(axis, tuple) else [axis]))
    x, statistic = dense(shape, dtype), dense([n for i, n in enumerate(shape) if i not in axes], accumulator(dtype))
    if "groups" in options:
        statistic = dense((shape[0], options["groups"]), statistic.dtype)
    given = {"x": x, "weight": dense(weight_shape or [shape[each] for each in axes], dtype)}
    given |= {"dy": x, "rstd": statistic} if backward else {}
    results = ["dx"] if backward else ["y", "rstd"]
    if operation == "add":
        given["dtotal" if backward else "residual"] = x
        results += [] if backward else ["total"]
    elif operation.startswith("gate"):
        given["gate"], results = x, results + ["dgate"] * backward
        options |= {"activation": "silu", "gate_first": operation == "gate_before"}
    elif operation == "layer":
        given["bias"], options["centered"] = dense(bias_shape, dtype) if bias_shape else given["weight"], True
    elif operation == "fp8":
        results, options = ["y", "scale_out"], options | {"fp8": "e4m3"}
    given |= {name: dense(each, dtype) if type(each) is tuple else each for name, each in dict(neighbours).items()}
    given = {name: each for name, each in given.items() if each}
    if options.get("centered"):
        given, results = (given | {"mean": statistic}, results) if backward else (given, [*results, "mean"])
    if backward:
        results += [f"d{name}" for name in ("weight", "bias", "gain", "shift", "x_scale") if name in given]
        given, results = (given | {"branch": x}, [*results, "dresidual"]) if "x_scale" in given else (given, results)
    return checked_problem(Options(axis=axes, **options), given, results, {})


def rotation(shape, table_dtype="bfloat16", width=None, **options):
    table = dense((shape[-3], 1, width or shape[-1]), table_dtype)
    return {"shape": shape, "neighbours": {"cos": table, "sin": table}, **options}


def modulation(shape, *more, **options):
    shapes = dict.fromkeys(("gain", "shift", *more), (shape[0], 1, shape[-1])) | {"weight": None}
    return {"shape": shape, "neighbours": shapes, "centered": True, **options}


EXAMPLES = int(os.environ.get("CUPY_RMSNORM_TEST_EXAMPLES", "3"))


def projection(rows, width, outputs, dtype="bfloat16", glu=None, has_norm=True):
    """Without a norm it has an addend, as the projections that end attention and the MLP do."""
    x, weight = dense((rows, width), dtype), dense((width,), dtype) if has_norm else None
    operands = named_operands(x, weight, None, [dense((count, width), dtype) for count in outputs], None)
    if not has_norm and len(outputs) == 1:
        operands["addend"] = dense((rows, *outputs), dtype)
    settings = Projection(Options(rounding="before_weight") if has_norm else None, checked_glu(glu))
    return checked_projection(settings, operands, labels={})


def projections_of_a_decoder(rows, width, inner, dtype="bfloat16"):
    """By name. The first two also come without their norm, as they do where the planner leaves that out."""
    for has_norm in (True, False):
        apart = "" if has_norm else ", the norm apart"
        yield f"q, k and v{apart}", projection(rows, width, (width, width // 4, width // 4), dtype, has_norm=has_norm)
        yield f"gate and up{apart}", projection(rows, width, (inner, inner), dtype, "silu", has_norm)
    yield "down", projection(rows, inner, (width,), dtype, has_norm=False)
    yield "head", projection(rows, width, (151936,), dtype)
