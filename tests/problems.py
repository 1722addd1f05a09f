"""Problems to plan, made without any array."""

from cupy_rmsnorm._dtypes import accumulator
from cupy_rmsnorm._operands import dense
from cupy_rmsnorm._options import Options
from cupy_rmsnorm._problem import describe


def problem(shape, backward=False, operation="plain", dtype="bfloat16", weight_shape=None, axis=-1, **options):
    x, statistic = (
        dense(shape, dtype),
        dense([n for i, n in enumerate(shape) if i != axis % len(shape)], accumulator(dtype)),
    )
    given = {"x": x, "weight": dense(weight_shape or [shape[axis]], dtype)}
    given |= {"dy": x, "rstd": statistic} if backward else {}
    results = ["dx", "dweight"] if backward else ["y", "rstd"]
    if operation == "add":
        given["dtotal" if backward else "residual"] = x
        results += [] if backward else ["total"]
    elif operation.startswith("gate"):
        given["gate"], results = x, results + ["dgate"] * backward
        options |= {"activation": "silu", "gate_first": operation == "gate_before"}
    elif operation == "layer":
        given |= {"bias": given["weight"]} | ({"mean": statistic} if backward else {})
        results, options = [*results, "dbias" if backward else "mean"], options | {"centered": True}
    elif operation == "fp8":
        results, options = ["y", "scale_out"], options | {"fp8": "float8_e4m3fn"}
    return describe(Options(axis=(axis,), **options), given, results, {})
