"""Where a call rounds on the way to y. The kernels and the formula follow this."""

from collections.abc import Mapping

from .dtypes import ITEMSIZE, promoted
from .options import Options
from .steps import STEPS, steps_in

# The norm's own are a row's length, the row over that, xhat, its product with the weight, and that plus the bias.
ROUNDED = ("length", "unit", "xhat", "product", "norm", *(name for step in STEPS for name in step.rounded))


def roundings(options: Options, dtypes: Mapping[str, str], normalised: str, out: str) -> dict[str, str]:
    """The format of each value that is rounded.

    `dtypes` has each operand's. `normalised` is the dtype of what is normalised, and `out` is y's.
    """
    formats: dict[str, str] = {}
    wide = options.wide_dtype or out
    if options.rounds_length:
        formats["length"] = normalised
    if options.rounds_unit_vector:
        formats["unit"] = normalised
    if options.rounding == "before_weight":
        formats["xhat"] = normalised if ITEMSIZE[normalised] < ITEMSIZE[wide] else wide
        if "weight" in dtypes:
            formats["product"] = promoted(formats["xhat"], dtypes["weight"])
    steps = steps_in(options, dtypes)
    is_followed = any(step.follows_norm(options) for step in steps)
    if options.stepwise:
        # Eager code narrows its result last, so out_dtype can only widen the norm.
        x = options.dx_dtype or dtypes["x"]
        formats["norm"] = norm = wide if ITEMSIZE[wide] > ITEMSIZE[x] else x
        last: str | None = "norm"
        for step in steps:
            formats |= (own := step.roundings(options, dtypes, x, norm))
            if step.follows_norm(options):
                last = next(reversed(own), None)
        if last and formats[last] == out:  # y's own rounding repeats it
            del formats[last]

    next_rounding = formats.get("norm") or (None if is_followed else out)
    if "bias" not in dtypes and formats.get("product") == next_rounding:
        formats.pop("product", None)
    return formats
