"""Where a call rounds on the way to y. The kernels and both formulas follow this."""

from collections.abc import Mapping
from typing import NamedTuple

from .dtypes import ITEMSIZE, promoted
from .options import Options


class Roundings(NamedTuple):
    """The format that each value is rounded to, or None where it is not."""

    branch: str | None = None  # x · x_scale
    xhat: str | None = None
    product: str | None = None  # xhat · weight
    norm: str | None = None  # that, plus the bias
    factor: str | None = None  # 1 + gain
    gained: str | None = None  # norm · factor
    shifted: str | None = None  # that, plus the shift
    cos: str | None = None  # norm · cos
    sin: str | None = None
    rotated: str | None = None  # their sum


def roundings(options: Options, dtypes: Mapping[str, str], normalised: str, out: str) -> Roundings:
    """`dtypes` has each operand's. `normalised` is the dtype of what is normalised, and `out` is y's."""
    steps: dict[str, str] = {}
    if options.rounding == "before_weight":
        steps["xhat"] = normalised if ITEMSIZE[normalised] < ITEMSIZE[out] else out
        if "weight" in dtypes:
            steps["product"] = promoted(steps["xhat"], dtypes["weight"])
    if options.stepwise:
        # Eager code narrows its result last, so out_dtype can only widen the norm.
        x = options.dx_dtype or dtypes["x"]
        steps["norm"] = norm = out if ITEMSIZE[out] > ITEMSIZE[x] else x
        if "x_scale" in dtypes:
            steps["branch"] = promoted(x, dtypes["x_scale"])
        if "gain" in dtypes:
            steps |= {"factor": dtypes["gain"], "gained": promoted(norm, dtypes["gain"])}
        if "shift" in dtypes:
            steps["shifted"] = promoted(steps.get("gained", norm), dtypes["shift"])
        if "cos" in dtypes:
            steps |= {name: promoted(norm, dtypes[name]) for name in ("cos", "sin")}
            steps["rotated"] = promoted(steps["cos"], steps["sin"])

    # A rounding that the next one repeats is left to that, and y's own comes last.
    after_norm = next((step for name, step in _LAST_STEPS.items() if name in dtypes), None)
    is_activated = options.gates_after or options.post_activation
    if not is_activated and steps.get(last := after_norm or "norm") == out:
        del steps[last]
    next_rounding = steps.get("norm") or (None if after_norm or is_activated else out)
    if "bias" not in dtypes and steps.get("product") == next_rounding:
        steps.pop("product", None)
    return Roundings(**steps)


_LAST_STEPS = {"cos": "rotated", "shift": "shifted", "gain": "gained"}
