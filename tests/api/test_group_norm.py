"""GroupNorm on arrays, in both layouts."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cupy_rmsnorm
from cupy_rmsnorm import group_norm, group_norm_backward, reference
from cupy_rmsnorm._spec.dtypes import FLOATS

from ..support.backends import LAYOUTS, Backend
from ..support.exact import exact_group_norm
from ..support.group_norm import CASES, LAST, SILU, Groups, assert_right, check, compute, results
from ..support.oracle import same_bits
from ..support.problems import EXAMPLES


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(2)
def test_values(native_or_emulated, name):
    check(native_or_emulated, CASES[name])


@pytest.fixture(params=["numpy", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def native_or_emulated(request):
    """GroupNorm has one path on every GPU."""
    with Backend(request.param) as backend:
        yield backend


@pytest.fixture
def kernels(kernel_device):
    with Backend("gpu" if kernel_device == "cuda" else "emulator") as backend:
        yield backend


@pytest.mark.parametrize("name", ["odd, first", "a middle axis", "no positions"])
def test_the_reference(name):
    case = CASES[name]
    arrays = case.arrays()
    exact = exact_group_norm(arrays, case.groups, **case.options)
    for result, values in results(reference, arrays, case.groups, **case.options).items():
        np.testing.assert_allclose(values, exact[result], rtol=1e-10, atol=1e-11)


both_layouts = pytest.mark.parametrize("layouts", [{}, LAST], ids=["first", "last"])


@pytest.mark.gpu
@both_layouts
@pytest.mark.parametrize("shape", [(2, 320, 64, 64), (1, 128, 3, 96, 128), (2, 1280, 16, 16), (3, 512, 3999)], ids=str)
def test_sizes_that_fill_a_gpu(shape, layouts):
    with Backend("gpu") as backend:
        check(backend, Groups(shape, 32, options=SILU, layouts=layouts))


@both_layouts
def test_hard_groups_beside_each_other(kernels, layouts):
    case = Groups((8, 8, 50, 48), 2, "float32", options={"eps": 0.0}, layouts=layouts)
    arrays = case.arrays()
    x = arrays["x"]
    x[0, :4] += 1e5
    x[1] *= 1e25
    x[2] *= 1e-25
    x[3, 0, 0, 0] = 1e4  # where the sums' pivot is
    x[4] += np.linspace(0, 1e3, 50)[:, None]
    x[5] += 1e3 * np.arange(8)[:, None, None]
    x[6, 4:, :25] = 0
    check(kernels, case, arrays)


@pytest.mark.parametrize(
    ("shape", "layouts"), [((4, 6, 5, 7), LAST), ((4, 6, 5, 7), {"x": "ragged"}), ((4, 600, 3), {})], ids=str
)
def test_float64_groups_whose_squares_leave_the_range(native_or_emulated, shape, layouts):
    """A power of two changes neither y nor any rounding, so each group is compared with its plain self."""
    case = Groups(shape, 2, "float64", options={"eps": 0.0}, layouts=layouts)
    arrays = case.arrays()
    factors = 2.0 ** np.array([[531, 0], [0, -560], [1000, 531], [0, 0]])
    for_channels = factors.repeat(shape[1] // 2, 1).reshape(*shape[:2], *[1] * (len(shape) - 2))
    found = compute(native_or_emulated, case, arrays | {"x": arrays["x"] * for_channels})
    found |= {"mean": found["mean"] / factors, "rstd": found["rstd"] * factors, "dx": found["dx"] * for_channels}
    assert_right(found, case, arrays)


@both_layouts
def test_a_constant_group_gives_the_bias_and_a_nan_stays_in_its_group(kernels, layouts):
    case = Groups((3, 8, 50, 48), 2, "float32", layouts=layouts)
    arrays = case.arrays()
    arrays["x"][0], arrays["x"][1, 5, 7, 7], arrays["x"][2, 0, 49, 47] = 1234.567, np.nan, np.inf
    found = compute(kernels, case, arrays)
    assert (found["y"][0] == arrays["bias"][:, None, None]).all()
    is_lost = np.array([[0, 0], [0, 1], [1, 0]], bool).repeat(4, 1)[:, :, None, None]
    assert all((np.isnan(found[name]) == is_lost).all() for name in ("y", "dx"))


@pytest.mark.parametrize("name", ["channels first", "channels last"])
def test_a_sample_keeps_its_bits_in_any_batch_and_gradients_from_run_to_run(kernel_device, name):
    case, place = CASES[name], "gpu" if kernel_device == "cuda" else "emulator"
    arrays = case.arrays()
    last = arrays | {name: arrays[name][-1:] for name in ("x", "dy")}
    with Backend(place, seed=1) as backend:
        whole = compute(backend, case, arrays)
        alone = compute(backend, dataclasses.replace(case, shape=last["x"].shape), last)
    with Backend(place, seed=2) as backend:
        again = compute(backend, case, arrays)
    assert all(same_bits(whole[name], again[name]) for name in whole)
    assert all(same_bits(whole[name][-1:], alone[name]) for name in ("y", "dx", "mean", "rstd"))


@pytest.mark.parametrize("name", ["channels first", "channels last"])
def test_in_place(kernels, name):
    case = CASES[name]
    arrays = case.arrays()
    x, weight, bias = (kernels.put(arrays[each], case.layouts.get("all", "dense")) for each in ("x", "weight", "bias"))
    assert group_norm(x, case.groups, weight, bias, out=x, **SILU) is x
    assert same_bits(kernels.get(x), compute(kernels, case, arrays)["y"])


@pytest.mark.parametrize("shape", [(0, 6, 7, 7), (3, 6, 0, 7)], ids=str)
def test_empty(native_or_emulated, shape):
    arrays = {name: native_or_emulated.put(a) for name, a in Groups(shape, 3, "float32").arrays().items()}
    found = {name: native_or_emulated.get(each) for name, each in results(cupy_rmsnorm, arrays, 3).items()}
    assert found["y"].shape == found["dx"].shape == shape and found["rstd"].shape == (shape[0], 3)
    assert not found["dweight"].any() and not found["dbias"].any()


X, STATISTIC = np.ones((2, 6, 5), np.float32), np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"groups": 4}, ValueError, r"groups is 4; it must divide the 6 channels of x of shape \(2, 6, 5\)"),
        ({"groups": 0}, ValueError, "groups is 0; it must be positive"),
        ({"groups": None}, TypeError, "groups is None; it must be an int"),
        ({"groups": 3.0}, TypeError, "groups is 3.0; it must be an int"),
        ({"weight": np.ones(3)}, ValueError, r"weight has shape \(3,\);.* with channels on axis 1, needs \(6,\)"),
        ({"bias": np.ones((6, 1))}, ValueError, r"bias has shape \(6, 1\)"),
        ({"channel_axis": 0}, ValueError, "channel_axis is 0; .* not the first"),
        ({"channel_axis": -3}, ValueError, "channel_axis is -3"),
        ({"channel_axis": (1, 2)}, TypeError, "channel_axis is .* it must be an int"),
        ({"x": X[0, 0]}, ValueError, "must have from 2 to 24 axes"),
        ({"post_activation": "gelu"}, ValueError, "post_activation is 'gelu'"),
    ],
)
def test_refusals_come_before_any_launch(recorder, arguments, error, message):
    with pytest.raises(error, match=message):
        group_norm(**{"x": X, "groups": 3} | arguments)
    assert not recorder.launches


def test_backward_refuses_another_calls_statistics(recorder):
    with pytest.raises(ValueError, match=r"mean has shape \(2, 3\);.* needs \(2, 2\)"):
        group_norm_backward(X, X, 2, STATISTIC, STATISTIC)
    assert not recorder.launches


def test_image_sizes_share_their_kernels(recorder):
    for side in range(64, 512, 8):
        group_norm(np.empty((2, 32, side, side), np.float16), 4)
    # Only the one that adds up the chunks' sums has a tile for few, for more and for many.
    assert len(recorder.compiled) <= 5


@st.composite
def cases(draw):
    groups, width = draw(st.integers(1, 5)), draw(st.integers(1, 12) | st.just(32))
    sizes = draw(st.lists(st.integers(1, 9) | st.integers(1, 12).map(lambda n: 8 * n), max_size=3))
    sizes = sizes if math.prod(sizes) * groups * width < 60_000 else sizes[:1]
    axis, dtype = draw(st.integers(1, len(sizes) + 1)), draw(st.sampled_from(FLOATS))
    shape = (draw(st.integers(1, 3)), *sizes[: axis - 1], groups * width, *sizes[axis - 1 :])
    choices = {
        "eps": st.sampled_from([1e-5, 0.5]),
        "post_activation": st.just("silu"),
        "out_dtype": st.sampled_from(FLOATS),
    }
    options = draw(
        st.fixed_dictionaries({"channel_axis": st.sampled_from([axis, axis - len(shape)])}, optional=choices)
    )
    weight, bias = (draw(st.sampled_from([None, "same", *FLOATS])) for _ in range(2))
    names = st.sampled_from(["all", "x", "dy", "out", "weight"])
    layouts = draw(st.dictionaries(names, st.sampled_from(list(LAYOUTS)), max_size=3))
    offset = draw(st.sampled_from([0.0, 30.0]))
    return Groups(shape, groups, dtype, weight, bias, options, layouts, offset=offset, seed=draw(st.integers(0, 1000)))


@given(cases())
@settings(
    max_examples=EXAMPLES, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
def test_random_problems(kernel_device, case):
    with Backend("gpu" if kernel_device == "cuda" else "emulator") as backend:
        check(backend, case)
