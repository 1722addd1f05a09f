"""Runs a case forward and backward, and holds every element to a bound derived from the arithmetic."""

import dataclasses
import math

import ml_dtypes
import numpy as np

import cupy_rmsnorm
from cupy_rmsnorm import reference
from cupy_rmsnorm.testing import assert_close

from .exact import dtype_of, exact_results, intermediate_dtypes, logistic, rotation_terms, stored

BF16 = ml_dtypes.bfloat16
OPERATIONS = ("plain", "add", "gate_after", "gate_before", "layer")
_FUNCTIONS = {
    "plain": "rms_norm",
    "add": "add_rms_norm",
    "gate_after": "gated_rms_norm",
    "gate_before": "gated_rms_norm",
    "layer": "layer_norm",
    "add_layer": "add_layer_norm",
    "rotary": "rotary_rms_norm",
    "modulated": "modulated_norm",
    "add_modulated": "add_modulated_norm",
}
# A float64 result reaches a 16-bit format through float32.
HALF_ULP = 0.5 + 2**-12


@dataclasses.dataclass
class Case:
    shape: tuple
    operation: str = "plain"
    dtype: str = "bfloat16"
    axis: tuple = (-1,)
    weight: str | None = "same"  # a dtype
    bias: str | None = None
    other: str = "same"  # the dtype of the residual or the gate
    parameter_shape: tuple | None = None
    options: dict = dataclasses.field(default_factory=dict)
    layouts: dict = dataclasses.field(default_factory=dict)  # by operand, or "all"
    magnitude: object = 1.0  # of x, or of each of its rows
    seed: int = 0
    neighbours: dict = dataclasses.field(default_factory=dict)  # the shapes of cos, sin, scale, shift and x_scale
    neighbours_dtype: str = "same"

    def arrays(self):
        random = np.random.default_rng(self.seed)

        def draw(shape, dtype, scale=1.0):
            dtype = self.dtype if dtype == "same" else dtype
            return dtype and np.asarray(random.normal(size=shape) * scale).astype(dtype_of(dtype))

        sizes = self.parameter_shape or tuple(
            self.shape[axis] for axis in sorted(a % len(self.shape) for a in self.axis)
        )
        arrays = {"x": draw(self.shape, "same", self.magnitude)}
        arrays |= {"weight": draw(sizes, self.weight), "bias": draw(sizes, self.bias)}
        arrays["dy"] = draw(self.shape, self.options.get("out_dtype", "same"))
        if self.operation.startswith("add"):
            arrays["residual"] = draw(self.shape, self.other, self.magnitude)
            arrays["dtotal"] = draw(self.shape, self.options.get("residual_dtype", self.other))
        if self.operation.startswith("gate"):
            arrays["gate"] = draw(self.shape, self.other, 2.0)
        return arrays | {name: draw(shape, self.neighbours_dtype) for name, shape in self.neighbours.items()}


def tables(*shape):
    return {"cos": shape, "sin": shape}


def modulation(*shape, gated=False):
    return dict.fromkeys(("scale", "shift", "x_scale")[: 2 + gated], shape)


def run(module, operation, arrays, **options):
    """Every result of forward and backward, by name. `module` is cupy_rmsnorm or its reference."""
    x, dy, parameters = arrays["x"], arrays["dy"], (arrays.get("weight"), arrays.get("bias"))
    if operation.startswith("gate"):
        options["gate_first"] = operation == "gate_before"
    later = {
        name: value for name, value in options.items() if name not in ("eps", "out_dtype", "residual_dtype", "out")
    }
    function = _FUNCTIONS[operation]
    others = [arrays[name] for name in ("gate", "cos", "sin") if name in arrays]
    names = ["y", *["total"] * operation.startswith("add"), *["mean"] * ("rms" not in function), "rstd"]
    if operation.endswith("modulated"):
        parameters = arrays.get("scale"), arrays.get("shift"), *parameters
    if "x_scale" in arrays:
        options["x_scale"], later["x_scale"], later["x"] = arrays["x_scale"], arrays["x_scale"], x
    added = [arrays["residual"]] if "total" in names else []
    outputs = getattr(module, f"{function}_forward")(x, *added, *others, *parameters, **options)
    found = dict(zip(names, outputs, strict=True))
    saved = [x]
    if added:
        found["total"] = found["total"].astype(arrays["dtotal"].dtype) if module is reference else found["total"]
        saved, later["dx_dtype"] = [arrays["dtotal"], found["total"]], x.dtype
    statistics = [found[name] for name in ("mean", "rstd") if name in found]
    gradients = getattr(module, f"{function}_backward")(dy, *saved, *others, *statistics, *parameters, **later)
    return {name: value for name, value in (found | gradients._asdict()).items() if value is not None}


def compute(backend, case, arrays=None):
    arrays = case.arrays() if arrays is None else arrays
    placed = {
        name: backend.put(a, case.layouts.get(name, case.layouts.get("all", "dense"))) for name, a in arrays.items()
    }
    options = {"axis": case.axis, **case.options}
    if "out" in case.layouts:
        options["out"] = backend.put(np.full_like(arrays["dy"], np.nan), case.layouts["out"])
    found = {name: backend.get(result) for name, result in run(cupy_rmsnorm, case.operation, placed, **options).items()}
    for name, array in arrays.items():
        assert array is None or same_bits(backend.get(placed[name]), array), f"{name} was changed"
    backend.check_guards()
    return found


def check(backend, case, arrays=None):
    arrays = case.arrays() if arrays is None else arrays
    found = compute(backend, case, arrays)
    assert_within_bounds(found, case.operation, arrays, axis=case.axis, **case.options)
    return found


def assert_within_bounds(found, operation, arrays, **options):
    with np.errstate(all="ignore"):
        exact = exact_results(operation, arrays, **options)
        bounds = _bounds(exact, operation, arrays, options)
    for name, values in found.items():
        like = {"y": "dy", "total": "dtotal", "dresidual": "dtotal"}.get(name, name[1:])
        assert like not in arrays or values.dtype == arrays[like].dtype, f"{name} has dtype {values.dtype}"
        try:
            assert_close(values, exact[name], ulps=HALF_ULP, atol=np.reshape(bounds[name], values.shape))
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes()


def _bounds(exact, operation, arrays, options):
    """First-order bounds on each result before its last rounding. u is the accumulator's unit roundoff."""
    source = exact["total"].astype(arrays["dtotal"].dtype) if "total" in exact else arrays["x"]
    accumulator = np.finfo(np.float64 if source.dtype == np.float64 else np.float32)
    # In float64 the exact results err as much as we do.
    u, tiny = (
        float(accumulator.eps) * (1.0 if source.dtype == np.float64 else 0.5),
        float(accumulator.smallest_subnormal),
    )
    axes = tuple(sorted(axis % source.ndim for axis in np.atleast_1d(options.get("axis", -1))))
    cols = math.prod(source.shape[axis] for axis in axes)
    tree = (math.log2(max(cols, 1)) + 6) * u  # four terms in turn, a binary tree, and the scaling by 1 / cols

    def wide(name, absent=0.0):
        array = arrays.get(name)
        if array is None:
            return np.float64(absent)
        shape = [n if axis in axes else 1 for axis, n in enumerate(source.shape)]
        return array.astype(np.float64).reshape(shape if array.ndim == len(axes) else array.shape)

    def mean(values):
        return np.sum(values / max(cols, 1), axes, keepdims=True)

    def rounding_doubt(values, error, dtype):
        """How far apart two roundings of `values` can be, and the rounded values."""
        if dtype is None:
            return error, values
        low, high, rounded = (stored(v, dtype) for v in (values - error, values + error, values))
        return high - low + (error if dtype.itemsize >= accumulator.dtype.itemsize else 0), rounded

    before = after = 1.0
    gate_error = slope = slope_error = 0.0
    if "gate" in arrays:
        gate = wide("gate")
        sigmoid = 1 / (1 + np.exp(-gate))
        is_silu = options.get("activation", "silu") == "silu"
        value = gate * sigmoid if is_silu else sigmoid
        gate_error = (8 + 2 * np.abs(gate)) * u  # relative; the exponential's argument is rounded
        slope = np.abs(value * (1 - sigmoid) + sigmoid * is_silu)
        slope_error = 2 * gate_error * (np.abs(value) + sigmoid)
        before, after = (value, 1.0) if operation == "gate_before" else (1.0, value)
    before_error, after_error = (gate_error, 0.0) if operation == "gate_before" else (0.0, gate_error)

    values, rstd = source.astype(np.float64) * before, np.expand_dims(exact["rstd"], axes)
    rotates_first, values_error = options.get("rotate_first"), 0.0
    rotates_last = operation == "rotary" and not rotates_first
    if operation == "rotary":
        tables = (arrays[name].astype(np.float64) for name in ("cos", "sin"))
        own, other, partners = map(np.abs, rotation_terms(*tables, source.shape[-1], **options))
    if rotates_first:
        values_error = 3 * u * (np.abs(values) * own + np.abs(values)[..., partners] * other) + 2 * tiny
        values = exact["rotated"]
    centre = np.expand_dims(exact["mean"], axes) if "mean" in exact else 0.0
    centre_error = tree * mean(np.abs(values)) + tiny if "mean" in exact else 0.0
    xhat = (values - centre) * rstd
    rstd_error = tree / 2 + 3 * u + mean(xhat**2 * before_error) + (centre_error * rstd) ** 2 + tiny / rstd  # relative
    rstd_error = rstd_error + mean(np.abs(xhat) * values_error * rstd)
    xhat_error = np.abs(xhat) * (rstd_error + before_error + 2 * u) + (centre_error + values_error + tiny) * rstd + tiny

    weight = wide("weight", 1.0) + (options.get("weight_offset", 0.0) if arrays.get("weight") is not None else 0)
    weight_error = u * (np.abs(weight) + np.abs(wide("weight")))
    weight_dtype = None if arrays.get("weight") is None else arrays["weight"].dtype
    steps = intermediate_dtypes(options.get("rounding"), source.dtype, weight_dtype, arrays["dy"].dtype)
    used_error, used_xhat = rounding_doubt(xhat, xhat_error, steps[0])
    product = used_xhat * weight
    product_error = used_error * np.abs(weight) + np.abs(used_xhat) * weight_error + u * np.abs(product) + tiny
    affine = np.abs(product) + np.abs(wide("bias"))
    is_followed = (
        operation == "gate_after" or options.get("post_activation") or rotates_last or {"scale", "shift"} & set(arrays)
    )
    is_last = arrays.get("bias") is None and not is_followed and steps[1] == arrays["dy"].dtype
    affine_error = rounding_doubt(product, product_error, None if is_last else steps[1])[0] + 2 * u * affine

    dy = np.abs(wide("dy"))
    y_error, daffine = np.abs(after) * (affine_error + affine * after_error), dy * np.abs(after)
    daffine_error = daffine * after_error
    if "scale" in arrays or "shift" in arrays:
        factor, factor_error = np.abs(1 + wide("scale")), 2 * u * (1 + np.abs(wide("scale")))
        y_error = factor * (affine_error + 2 * u * affine) + factor_error * affine + 2 * u * np.abs(wide("shift"))
        daffine, daffine_error = dy * factor, dy * (factor_error + u * factor)
    if options.get("post_activation"):  # silu's first two derivatives are at most 1.1 and 0.5
        norm = exact["norm"]
        curve_error = (8 + 2 * np.abs(norm)) * u * logistic(norm) + 2**-126  # the reciprocal flushes subnormals
        y_error = 1.1 * affine_error + curve_error * np.abs(norm)
        daffine = dy * np.abs(logistic(norm) * (1 + norm * logistic(-norm)))
        daffine_error = dy * (0.5 * affine_error + 2 * curve_error * (1 + np.abs(norm)))
    if rotates_last:
        each_error = affine_error + 3 * u * affine
        y_error, daffine = each_error * own + each_error[..., partners] * other, dy * own + (dy * other)[..., partners]
        daffine_error = 3 * u * daffine
    g = daffine * np.abs(weight)
    g_error = daffine_error * np.abs(weight) + 2 * u * g + daffine * weight_error
    terms = g + np.abs(xhat) * mean(g * np.abs(xhat)) + (mean(g) if "mean" in exact else 0)
    inherited = g_error + mean(g_error) + xhat_error * mean(g * np.abs(xhat))
    inherited = inherited + np.abs(xhat) * mean(g * xhat_error + g_error * np.abs(xhat))
    dvalues = rstd * terms + np.abs(wide("dtotal"))
    dvalues_error = rstd * (inherited + terms * (tree + rstd_error)) + 4 * u * dvalues + tiny
    if rotates_first:
        each_error = dvalues_error + 3 * u * dvalues
        dvalues_error = each_error * own + (each_error * other)[..., partners] + 2 * tiny
    if operation == "gate_before":
        dgate = np.abs(wide("x")) * (dvalues_error * slope + dvalues * slope_error)
    else:
        dgate = np.abs(wide("dy")) * (affine_error * slope + affine * slope_error)

    def down_rows(name, terms, errors):
        summed = tuple(
            axis for axis, n in enumerate(np.broadcast_to(wide(name), _padded(wide(name), terms)).shape) if n == 1
        )
        count = math.prod(terms.shape[axis] for axis in summed)
        depth = min(count, count / 8 + 64)  # at least eight walkers share a long sum
        return np.sum(errors + (depth + 2) * u * terms + tiny, summed)

    return {
        "y": y_error + tiny,
        "total": np.zeros(source.shape),
        "rstd": rstd * rstd_error,
        "mean": centre_error,
        "dx": np.abs(before * wide("x_scale", 1.0))
        * (dvalues_error + dvalues * (before_error + 2 * u * ("x_scale" in arrays)))
        + tiny,
        "dresidual": dvalues_error,
        "dgate": dgate + tiny,
        "dweight": down_rows("weight", daffine * np.abs(xhat), daffine * used_error + np.abs(xhat) * daffine_error),
        "dbias": down_rows("bias", daffine, daffine_error),
        "dscale": down_rows("scale", dy * affine, dy * affine_error),
        "dshift": down_rows("shift", dy, 0.0),
        "dx_scale": down_rows("x_scale", dvalues * np.abs(wide("x")), dvalues_error * np.abs(wide("x"))),
    }


def _padded(parameter, like):
    return (1,) * (like.ndim - parameter.ndim) + parameter.shape
