"""vjp, against differences of the functions themselves."""

import functools

import numpy as np
import pytest
import torch

import cupy_rmsnorm
from cupy_rmsnorm import vjp

from ..support.calls import CALLS, X
from ..support.foreign import Foreign


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", CALLS)
def test_it_remembers_the_options(backend, name):
    function, (shapes, options), random = getattr(cupy_rmsnorm, name), CALLS[name], np.random.default_rng(0)
    arrays = {each: random.standard_normal(shape) for each, shape in shapes.items()}
    cotangents = [random.standard_normal(X) for _ in range(2 if "residual" in arrays else 1)]

    def listed(results):
        return list(results) if isinstance(results, tuple) else [results]

    def loss(**changed):
        results = listed(getattr(cupy_rmsnorm.reference, name)(**arrays | changed, **options))
        return sum((result * cotangent).sum() for result, cotangent in zip(results, cotangents, strict=True))

    given = {each: backend.put(array) for each, array in arrays.items()}
    results, backward = vjp(function, given.pop("x"), **given, **options)
    np.testing.assert_allclose(
        [*map(backend.get, listed(results))],
        listed(getattr(cupy_rmsnorm.reference, name)(**arrays, **options)),
        atol=1e-12,
    )
    gradients = backward(*map(backend.put, cotangents))
    for each in arrays.keys() - {"cos", "sin"}:
        step = 1e-6 * random.standard_normal(shapes[each])
        difference = (loss(**{each: arrays[each] + step}) - loss(**{each: arrays[each] - step})) / 2
        assert (backend.get(getattr(gradients, f"d{each}")) * step).sum() == pytest.approx(difference, rel=1e-5)


def test_each_gradient_has_its_arguments_dtype_and_may_be_written_into_an_array():
    x, residual = np.ones((2, 8), np.float16), np.ones((2, 8), np.float32)
    (y, _), backward = vjp(cupy_rmsnorm.add_rms_norm, x, residual, out_dtype="float32")
    found = backward(y, out=(dx := np.empty_like(x)))
    assert found.dx is dx and found.dresidual.dtype == np.float32


@pytest.mark.parametrize("name", CALLS)
def test_arguments_and_results_may_change_before_backward(native, name):
    function, (shapes, options), random = getattr(cupy_rmsnorm, name), CALLS[name], np.random.default_rng(0)
    given = {each: native.put(random.standard_normal(shape)) for each, shape in shapes.items()}
    dy = native.put(random.standard_normal(X))
    wanted = vjp(function, **given, **options, copy=False)[1](dy)
    results, backward = vjp(function, **given, **options)
    for array in (*given.values(), *(results if isinstance(results, tuple) else [results])):
        array += 1
    for found, expected in zip(backward(dy), wanted, strict=True):
        np.testing.assert_array_equal(native.get(found), native.get(expected))


@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_an_array_that_offers_only_dlpack_may_change_too(fused, layout):
    values = np.random.default_rng(0).standard_normal((3, 16)).astype(np.float32)
    x, weight, dy = fused.put(values, layout), fused.put(values[0]), fused.put(values[::-1])
    wanted = vjp(cupy_rmsnorm.rms_norm, x, weight, copy=False)[1](dy)
    _, backward = vjp(cupy_rmsnorm.rms_norm, Foreign(x), Foreign(weight))
    x += 1
    weight += 1
    for found, expected in zip(backward(dy)[:2], wanted, strict=False):
        np.testing.assert_array_equal(fused.get(found), fused.get(expected))


def test_a_tensor_may_change_and_without_a_copy_it_is_kept_itself(device):
    x, dy = torch.randn(2, 3, 16, device=device)
    (y, with_copy), (_, without) = (vjp(cupy_rmsnorm.rms_norm, x, copy=copy) for copy in (True, False))
    wanted = without(dy).dx
    x += y
    assert torch.equal(with_copy(dy).dx, wanted) and not torch.equal(without(dy).dx, wanted)


def test_a_partial_function():
    x, weight, dy = np.random.default_rng(0).standard_normal((3, 8))
    inner = functools.partial(cupy_rmsnorm.rms_norm, x, eps=9.0, weight_offset=1.0)
    y, backward = vjp(functools.partial(inner, eps=4.0), weight, eps=0.5)
    wanted_y, wanted = vjp(cupy_rmsnorm.rms_norm, x, weight, eps=0.5, weight_offset=1.0)
    assert (y == wanted_y).all() and (backward(dy).dx == wanted(dy).dx).all()


def test_refusals():
    x = np.ones((2, 8))
    for function in (cupy_rmsnorm.rms_norm_fp8, cupy_rmsnorm.rms_norm_forward, [np.sum], functools.partial(np.sum)):
        with pytest.raises(TypeError, match="it must be one of cupy_rmsnorm's add_layer_norm"):
            vjp(function, x)
    with pytest.raises(TypeError, match="out is given"):
        vjp(cupy_rmsnorm.rms_norm, x, out=x)
