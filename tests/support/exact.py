"""What each operation should give, in float64. It is written apart from the product, and imports nothing of it."""

import ml_dtypes
import numpy as np


def dtype_of(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def stored(values, dtype):
    """The values once a tensor of this dtype has held them. As in torch, a 16-bit one is reached through float32."""
    if dtype is None:
        return values
    return np.asarray(values, np.float32 if dtype.itemsize == 2 else dtype).astype(dtype).astype(np.float64)


def common_dtype(a, b):
    return a if a == b else np.dtype(f"f{max(a.itemsize, b.itemsize, 4)}")


def intermediate_dtypes(rounding, source, weight, out):
    """What xhat is rounded to, and its product with the weight."""
    if rounding != "before_weight":
        return None, None
    narrower = min(out, source, key=lambda dtype: dtype.itemsize)
    return narrower, None if weight is None else common_dtype(narrower, weight)


PARAMETERS = ("weight", "bias", "scale", "shift", "x_scale")


def rotation_terms(cos, sin, width, interleaved=False, rotary_dim=None, **_):
    """y[..., i] = values[..., i] * own[..., i] + values[..., source[i]] * other[..., i], set down a pair at a time."""
    pairs, is_shared = (rotary_dim or cos.shape[-1]) // 2, cos.shape[-1] != (rotary_dim or cos.shape[-1])
    own, other, source = np.ones((*cos.shape[:-1], width)), np.zeros((*sin.shape[:-1], width)), np.arange(width)
    for pair in range(pairs):
        a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + pairs)
        for column, partner, sign in (a, b, -1), (b, a, 1):
            entry = pair if is_shared else column
            own[..., column], other[..., column], source[column] = cos[..., entry], sign * sin[..., entry], partner
    return own, other, source


def logistic(values):
    return np.exp(-np.logaddexp(0, -values))


def exact_results(
    operation, arrays, axis=-1, eps=1e-6, weight_offset=0.0, rounding="once", activation="silu", **options
):
    """Every result by name, unrounded. dy has y's dtype, and dtotal has the total's. Nothing is stepwise."""
    x, out = arrays["x"], arrays["dy"].dtype
    axes = tuple(sorted(each % x.ndim for each in np.atleast_1d(axis).astype(int)))
    count = np.prod([x.shape[each] for each in axes])
    given = {name: a.astype(np.float64) for name, a in arrays.items() if a is not None}
    for name in PARAMETERS & given.keys():
        along = [n if each in axes else 1 for each, n in enumerate(x.shape)]
        padded = (1,) * (x.ndim - given[name].ndim) + given[name].shape
        given[name] = given[name].reshape(along if given[name].ndim == len(axes) else padded)

    def row_sum(values):
        return values.sum(axes, keepdims=True)

    found, source, values = {}, x.dtype, given["x"]
    is_centered = operation.endswith("layer") or options.get("centered")
    if operation.startswith("add"):
        source = arrays["dtotal"].dtype
        is_double = np.float64 in (
            arrays[name].dtype for name in ("x", "residual", "dtotal", "x_scale") if name in given
        )
        wide = np.dtype("f8" if is_double else "f4")
        values = stored(stored(stored(values * given.get("x_scale", 1.0), wide) + given["residual"], wide), source)
        found["total"] = values
    factor = slope = 1.0
    if operation.startswith("gate"):
        gate = given["gate"]
        rising, falling = logistic(gate), logistic(-gate)
        factor, slope = (
            (gate * rising, rising * (1 + gate * falling)) if activation == "silu" else (rising, rising * falling)
        )
    before, after = (factor, 1.0) if operation == "gate_before" else (1.0, factor)
    values = values * before
    if operation == "rotary":
        own, other, partners = rotation_terms(given["cos"], given["sin"], x.shape[-1], **options)

    def rotated(values):
        return values * own + values[..., partners] * other

    def rotated_back(gradient):
        found = gradient * own
        found[..., partners] += gradient * other
        return found

    rotates_first = options.get("rotate_first")
    rotates_last = operation == "rotary" and not rotates_first
    if rotates_first:
        values = found["rotated"] = rotated(values)
    if is_centered:
        found["mean"] = (row_sum(values) / count).squeeze(axes)
        values = values - row_sum(values) / count
    root = np.sqrt(row_sum(values**2) / count + eps)
    found["rstd"] = (1 / root).squeeze(axes)

    weight = given["weight"] + weight_offset if "weight" in given else 1.0
    weight_dtype = arrays["weight"].dtype if "weight" in given else None
    xhat_dtype, product_dtype = intermediate_dtypes(rounding, source, weight_dtype, out)
    xhat = stored(values / root, xhat_dtype)
    is_followed = (
        operation == "gate_after" or options.get("post_activation") or rotates_last or {"scale", "shift"} & given.keys()
    )
    is_stored_as_y = "bias" not in given and not is_followed and product_dtype == out
    affine = stored(xhat * weight, None if is_stored_as_y else product_dtype) + given.get("bias", 0.0)
    after = after * (1 + given.get("scale", 0.0))
    found["norm"], found["y"], daffine = affine, affine * after + given.get("shift", 0.0), given["dy"] * after
    if options.get("post_activation"):
        found["y"], daffine = affine * logistic(affine), daffine * logistic(affine) * (1 + affine * logistic(-affine))
    if rotates_last:
        found["y"], daffine = rotated(affine), rotated_back(given["dy"])

    # The chain rule, a step at a time: through the division, the root, the squares and the centring.
    droot = -row_sum(daffine * weight * values) / root**2
    dvalues = daffine * weight / root + droot / root * values / count
    if is_centered:
        dvalues = dvalues - row_sum(dvalues) / count
    if operation.startswith("add"):
        dvalues = found["dresidual"] = dvalues + given["dtotal"]
    found["dx"] = rotated_back(dvalues) if rotates_first else dvalues * before * given.get("x_scale", 1.0)
    if operation.startswith("gate"):
        found["dgate"] = slope * (dvalues * given["x"] if operation == "gate_before" else given["dy"] * affine)
    every_term = (daffine * xhat, daffine, given["dy"] * affine, given["dy"], dvalues * given["x"])
    for name, terms in zip(PARAMETERS, every_term, strict=True):
        if name in given:
            shared = tuple(each for each, n in enumerate(given[name].shape) if n == 1)
            found[f"d{name}"] = terms.sum(shared).reshape(arrays[name].shape)
    return found


def exact_group_norm(arrays, groups, channel_axis=1, eps=1e-6, post_activation=None, **_):
    """Every result by name, and under "sizes" the size of the terms that each sums. It takes one group at a time."""
    given = {name: a.astype(np.float64) for name, a in arrays.items() if a is not None}
    x, dy = (np.moveaxis(given[name], channel_axis, 1) for name in ("x", "dy"))
    samples, channels = x.shape[:2]
    weight, bias = given.get("weight", np.ones(channels)), given.get("bias", np.zeros(channels))
    shapes = dict.fromkeys(("y", "dx"), x.shape) | dict.fromkeys(("mean", "rstd"), (samples, groups))
    shapes |= dict.fromkeys(("dweight", "dbias"), channels)
    found, sizes = ({name: np.zeros(shape) for name, shape in shapes.items()} for _ in range(2))
    for sample, group in np.ndindex(samples, groups):
        own = slice(group * channels // groups, (group + 1) * channels // groups)
        values, w, b = x[sample, own].reshape(channels // groups, -1), weight[own, None], bias[own, None]
        from_first = values - values[0, 0]
        centred = from_first - from_first.mean()
        rstd = 1 / np.sqrt((centred**2).mean() + eps)
        xhat, incoming = centred * rstd, dy[sample, own].reshape(values.shape)
        y = norm = xhat * w + b
        dnorm = incoming
        if post_activation:
            y, dnorm = norm * logistic(norm), incoming * logistic(norm) * (1 + norm * logistic(-norm))
        dx = rstd * (dnorm * w - (dnorm * w).mean() - xhat * (dnorm * w * xhat).mean())
        found["mean"][sample, group], found["rstd"][sample, group] = values[0, 0] + from_first.mean(), rstd
        found["dweight"][own] += (dnorm * xhat).sum(1)
        found["dbias"][own] += dnorm.sum(1)
        # Backward uses the mean as it was stored, so its xhat is off by that rounding.
        spread, norms_size = 1 + np.abs(xhat), (1 + np.abs(xhat)) * np.abs(w) + np.abs(b)
        doubt = (1 + np.abs(values.mean()) * rstd / 8) * (1 + norms_size * bool(post_activation))
        term = np.abs(incoming) * doubt
        sizes["mean"][sample, group], sizes["rstd"][sample, group] = np.abs(centred).mean(), rstd
        sizes["dweight"][own] += (term * spread).sum(1)
        sizes["dbias"][own] += term.sum(1)
        dx_size = rstd * (term * np.abs(w) + spread * (term * np.abs(w) * spread).mean())
        for name, result, size in (("y", y, norms_size), ("dx", dx, dx_size)):
            found[name][sample, own], sizes[name][sample, own] = (
                each.reshape(x[sample, own].shape) for each in (result, size)
            )
    for results in (found, sizes):
        results |= {name: np.moveaxis(results[name], 1, channel_axis) for name in ("y", "dx")}
    return found | {"sizes": sizes}
