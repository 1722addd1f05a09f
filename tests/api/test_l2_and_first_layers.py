"""`l2_norm`, an add without a residual, a centred gated norm and ReLU, against formulas in torch's float64."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cupy_rmsnorm
from cupy_rmsnorm import reference, vjp

from ..support.oracle import same_bits

BF16 = ml_dtypes.bfloat16
random = np.random.default_rng(0)


def exact(formula, arrays, dy):
    """The result, and the gradient of each array."""
    leaves = [torch.tensor(each.astype(np.float64), requires_grad=True) for each in arrays]
    y = formula(*leaves)
    return [each.detach().numpy() for each in (y, *torch.autograd.grad(y, leaves, torch.tensor(dy.astype(np.float64))))]


def assert_rows_near(found, wanted, most, axis=-1):
    """Each row by itself, since their sizes differ by many orders."""
    size = np.abs(wanted).max(axis, keepdims=True)
    assert (np.abs(found.astype(np.float64) - wanted) <= most * size).all()


def l2(eps, clamp, axis):
    if clamp:
        return lambda x: x / x.norm(dim=axis, keepdim=True).clamp(min=eps)
    return lambda x: x / (x.square().sum(axis, keepdim=True) + eps).sqrt()


@pytest.mark.parametrize("clamp", [False, True])
@pytest.mark.parametrize(("width", "dtype", "most"), [(72, np.float32, 1e-5), (1027, BF16, 2**-7)])
def test_l2_norm_on_both_sides_of_eps(backend, clamp, width, dtype, most):
    sizes = np.array([[0.0], [1e-30], [1e-6], [3e-4], [1.0], [1e30]])
    x, dy = ((random.normal(size=(6, width)) * each).astype(dtype) for each in (sizes, 1.0))
    y, backward = vjp(cupy_rmsnorm.l2_norm, backend.put(x), eps=1e-3, clamp=clamp)
    gradients = backward(backend.put(dy))
    assert gradients.dweight is None and gradients.dbias is None
    for found, wanted in zip((y, gradients.dx), exact(l2(1e-3, clamp, -1), [x], dy), strict=True):
        assert_rows_near(backend.get(found), wanted, most)


@pytest.mark.parametrize("axis", [0, (0, 2)])
def test_l2_norm_along_other_axes_and_its_reference(native, axis):
    x, dy = random.normal(size=(2, 5, 3, 4)) * [[[[1e-3], [1], [1e3]]], [[[1], [1], [1]]]]
    wanted = exact(l2(0.1, True, axis), [x], dy)
    for module, put, get in ((cupy_rmsnorm, native.put, native.get), (reference, np.asarray, np.asarray)):
        y, rstd = module.l2_norm_forward(put(x), axis=axis, eps=0.1, clamp=True)
        dx = module.l2_norm_backward(put(dy), put(x), rstd, axis=axis, eps=0.1, clamp=True).dx
        np.testing.assert_allclose([get(y), get(dx)], wanted, rtol=1e-10, atol=1e-12)


def test_a_nan_stays_one_under_the_clamp(fused):
    x = np.array([[np.nan, 1], [3, 4]], np.float32)
    y = fused.get(cupy_rmsnorm.l2_norm(fused.put(x), clamp=True))
    np.testing.assert_allclose(y, [[np.nan, np.nan], [0.6, 0.8]], rtol=1e-6)


def test_l2_norms_backward_is_checked_against_its_forward():
    x = np.ones((2, 8), np.float32)
    _, rstd = cupy_rmsnorm.l2_norm_forward(x, clamp=True, eps=0.5)
    with pytest.raises(ValueError, match="clamp is False here"):
        cupy_rmsnorm.l2_norm_backward(x, x, rstd, eps=0.5)
    with pytest.raises(ValueError, match="eps is 1e-06 here"):
        cupy_rmsnorm.l2_norm_backward(x, x, rstd, clamp=True)
    with pytest.raises(ValueError, match="l2_norm's"):
        cupy_rmsnorm.rms_norm_backward(x, x, rstd)


@pytest.mark.parametrize(
    ("dtype", "total_dtype", "function"),
    [(BF16, None, "rms_norm"), (BF16, np.float32, "layer_norm"), (np.float32, BF16, "rms_norm")],
)
def test_without_a_residual_the_total_is_a_copy_of_x(backend, dtype, total_dtype, function):
    x, dy, weight = (random.normal(size=shape).astype(dtype) for shape in ((5, 200), (5, 200), 200))
    dtotal, adding = dy[::-1].astype(total_dtype or dtype), getattr(cupy_rmsnorm, f"add_{function}")
    given = backend.put(x)
    (y, total), backward = vjp(adding, given, None, backend.put(weight), residual_dtype=total_dtype)
    assert total is not given and same_bits(backend.get(total), x.astype(total_dtype or dtype))
    gradients = backward(backend.put(dy), backend.put(dtotal))
    norm = getattr(F, function)
    wanted = exact(lambda x, w: norm(x, (200,), w, eps=1e-6), [backend.get(total), weight], dy)
    wanted[1] += dtotal.astype(np.float64)
    for found, right in zip((y, gradients.dx, gradients.dweight), wanted, strict=True):
        assert found.dtype == dtype
        assert_rows_near(backend.get(found), right, 2**-7 if dtype == BF16 else 1e-5)


@pytest.mark.parametrize("gate_first", [False, True])
def test_a_centred_gated_norm_with_swish(backend, gate_first):
    arrays = [random.normal(1, size=shape).astype(np.float32) for shape in ((7, 100), (7, 100), 100, 100)]
    dy = random.normal(size=(7, 100)).astype(np.float32)

    def formula(x, gate, weight, bias):
        before, after = (F.silu(gate), 1) if gate_first else (1, F.silu(gate))
        return F.layer_norm(x * before, (100,), weight, bias, 1e-6) * after

    options = {"centered": True, "activation": "swish", "gate_first": gate_first}
    y, backward = vjp(cupy_rmsnorm.gated_rms_norm, *map(backend.put, arrays), **options)
    for found, wanted in zip((y, *backward(backend.put(dy))), exact(formula, arrays, dy), strict=True):
        assert_rows_near(backend.get(found), wanted, 1e-5)


def test_a_centred_gated_backward_needs_the_mean():
    x = np.ones((2, 8), np.float32)
    _, _, rstd = cupy_rmsnorm.gated_rms_norm_forward(x, x, centered=True)
    with pytest.raises(TypeError, match="mean is None"):
        cupy_rmsnorm.gated_rms_norm_backward(x, x, x, rstd, centered=True)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_relu_after_the_norm(backend, is_grouped):
    arrays = [random.normal(size=shape).astype(np.float32) for shape in ((3, 12, 12), 12, 12)]
    dy = random.normal(size=(3, 12, 12)).astype(np.float32)
    x, *parameters = map(backend.put, arrays)
    if is_grouped:
        y, backward = vjp(cupy_rmsnorm.group_norm, x, 3, *parameters, post_activation="relu")
    else:
        y, backward = vjp(cupy_rmsnorm.layer_norm, x, *parameters, post_activation="relu")

    def formula(x, *parameters):
        return (
            F.group_norm(x, 3, *parameters, 1e-6) if is_grouped else F.layer_norm(x, (12,), *parameters, 1e-6)
        ).relu()

    for found, wanted in zip((y, *backward(backend.put(dy))), exact(formula, arrays, dy), strict=True):
        np.testing.assert_allclose(backend.get(found), wanted, atol=2e-5)
