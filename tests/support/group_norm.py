"""GroupNorm's cases, and the check of one against float64."""

import dataclasses

import numpy as np

import cupy_rmsnorm
from cupy_rmsnorm.testing import assert_close

from .exact import dtype_of, exact_group_norm
from .oracle import HALF_ULP, same_bits

SILU, LAST = {"post_activation": "silu"}, {"all": "channels_last"}


# A thread adds up at most 32 terms in turn, and all else is a tree or is float64.
ROUNDINGS = 24


@dataclasses.dataclass
class Groups:
    shape: tuple
    groups: int
    dtype: str = "bfloat16"
    weight: str | None = "same"  # a dtype
    bias: str | None = "same"
    options: dict = dataclasses.field(default_factory=dict)
    layouts: dict = dataclasses.field(default_factory=dict)  # by operand, or "all"
    magnitude: float = 1.0
    offset: float = 0.5  # of the mean from zero, in deviations
    seed: int = 0

    def arrays(self):
        random, channels = np.random.default_rng(self.seed), self.shape[self.options.get("channel_axis", 1)]

        def stored(values, dtype):
            return dtype and np.asarray(values).astype(dtype_of(self.dtype if dtype == "same" else dtype))

        return {
            "x": stored((random.normal(size=self.shape) + self.offset) * self.magnitude, "same"),
            "dy": stored(random.normal(size=self.shape), self.options.get("out_dtype", "same")),
            "weight": stored(random.normal(size=channels), self.weight),
            "bias": stored(random.normal(size=channels), self.bias),
        }


def results(module, arrays, groups, **options):
    x, parameters = arrays["x"], (arrays["weight"], arrays["bias"])
    y, mean, rstd = module.group_norm_forward(x, groups, *parameters, **options)
    later = {name: options[name] for name in ("channel_axis", "post_activation") if name in options}
    gradients = module.group_norm_backward(arrays["dy"], x, groups, mean, rstd, *parameters, **later)
    found = {"y": y, "mean": mean, "rstd": rstd, **gradients._asdict()}
    return {name: each for name, each in found.items() if each is not None}


def compute(backend, case, arrays):
    layouts = {name: case.layouts.get(name, case.layouts.get("all", "dense")) for name in arrays}
    placed = {name: backend.put(array, layouts[name]) for name, array in arrays.items()}
    options = dict(case.options)
    if "out" in case.layouts:
        options["out"] = backend.put(np.full_like(arrays["dy"], np.nan), case.layouts["out"])
    found = results(cupy_rmsnorm, placed, case.groups, **options)
    if layouts["x"] in ("dense", "channels_last") and "out" not in options:
        steps = [[n // each.itemsize for n in each.strides] for each in (placed["x"], found["y"], found["dx"])]
        assert all(size == 1 or a == b == c for size, a, b, c in zip(case.shape, *steps, strict=True))
    assert all(array is None or same_bits(backend.get(placed[name]), array) for name, array in arrays.items())
    return {name: backend.get(each) for name, each in found.items()}


def assert_right(found, case, arrays):
    exact = exact_group_norm(arrays, case.groups, **case.options)
    accumulator = np.finfo(found["rstd"].dtype)
    # The quick sigmoid of 16-bit results errs by 2^-17.
    is_quick = "post_activation" in case.options and found["y"].itemsize == 2
    for name, values in found.items():
        like = arrays.get({"y": "dy"}.get(name, name[1:]))
        assert like is None or values.dtype == like.dtype, name
        error = 2.0**-16 if is_quick and like is not None else ROUNDINGS * accumulator.eps / 2
        try:
            assert_close(values, exact[name], ulps=HALF_ULP + (like is None), atol=error * exact["sizes"][name])
        except AssertionError as failure:
            raise AssertionError(f"{name}: {failure}") from None


def check(backend, case, arrays=None):
    arrays = arrays or case.arrays()
    assert_right(found := compute(backend, case, arrays), case, arrays)
    return found


CASES = {
    "channels first": Groups((2, 20, 72, 40), 4, options=SILU),
    "channels last": Groups((2, 80, 24, 25), 8, options=SILU, layouts=LAST),
    "channels last, in fours": Groups((2, 96, 24, 25), 8, options=SILU, layouts=LAST),
    "odd, first": Groups((3, 6, 7, 7), 3, "float32", bias=None),
    "odd, last": Groups((2, 30, 9, 33), 6, "float16", "float32", None, {"channel_axis": 1}, LAST),
    "no positions": Groups((37, 48), 3, options=SILU),
    "the last axis": Groups((2, 3, 5, 40, 16), 16, "float64", None, None, {"channel_axis": -1}),
    "a middle axis": Groups((2, 5, 12, 40), 1, options={"channel_axis": 2, "out_dtype": "float32"}),
    "cropped": Groups((2, 8, 9, 300), 2, layouts={"x": "ragged", "dy": "channels_last", "weight": "stepped"}),
    "many chunks": Groups((1, 128, 2100), 1, layouts={"all": "channels_last", "dy": "dense", "out": "dense"}),
    "many samples": Groups((300, 4, 3), 2),
}
