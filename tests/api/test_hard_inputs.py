"""Inputs on which other RMSNorm kernels gave wrong numbers with no error. Torch's are in tests/torch."""

import numpy as np
import pytest

import cupy_rmsnorm
from cupy_rmsnorm._plan.planner import plan
from cupy_rmsnorm.testing import assert_close

from ..support.backends import H100, Backend
from ..support.hard_inputs import DX, Y, near
from ..support.oracle import BF16, OPERATIONS, Case, check, compute, same_bits
from ..support.problems import problem

A = np.array([[1, 2, 3, 4]], np.float32)
every_operation = pytest.mark.parametrize("operation", OPERATIONS)


def test_the_worked_example_with_a_broadcast_gradient(backend):
    x, weight, one = backend.put(A), backend.put(np.ones(4, np.float32)), backend.put(np.ones(1, np.float32))
    y, rstd = cupy_rmsnorm.rms_norm_forward(x, weight)
    dx, dweight, dbias = cupy_rmsnorm.rms_norm_backward(np.broadcast_to(one, (1, 4)), x, rstd, weight)
    assert backend.get(y)[0].tolist() == near(Y)
    assert backend.get(dx)[0].tolist() == near(DX)
    assert backend.get(dweight).tolist() == near(Y)
    assert dbias is None


@every_operation
def test_more_rows_than_a_grid_has_in_y(backend, operation):
    if backend.name.startswith("emulator") and (operation != "plain" or "staged" in backend.name):
        pytest.skip("too slow to emulate; the GPU runs it")
    check(backend, Case((65537, 8), operation, "float32"))


@every_operation
@pytest.mark.parametrize("shape", [(3, 0, 64), (0, 64)])
def test_no_rows(backend, operation, shape):
    found = compute(backend, Case(shape, operation, bias="float32"))
    assert found["y"].shape == found["dx"].shape == shape and found["rstd"].shape == shape[:-1]
    assert found["dweight"].tolist() == found["dbias"].tolist() == [0] * 64


def test_no_columns(backend):
    found = compute(backend, Case((3, 0)))
    assert found["y"].shape == found["dx"].shape == (3, 0) and found["dweight"].shape == (0,)
    assert np.isnan(found["rstd"]).all()


def test_dweight_is_summed_in_float32(fused):
    ones = np.ones((40001, 128), BF16)
    found = compute(fused, Case(ones.shape), {"x": ones, "dy": ones, "weight": np.ones(128, np.float32)})
    assert found["dweight"].tolist() == pytest.approx([40001] * 128, abs=0.1)


@pytest.mark.parametrize(
    ("dtype", "value", "eps"),
    [
        (np.float16, 60000, 1e-6),
        (np.float32, 1e25, 1e-6),
        (BF16, 1e25, 1e-6),
        (BF16, 3e38, 1e-6),
        (np.float32, 1e-25, 0),
        (np.float32, 1e-38, 0),
        (np.float64, 1e200, 1e-6),
        (np.float64, 1e-200, 0),
    ],
)
def test_squares_that_leave_the_range(backend, dtype, value, eps):
    y = cupy_rmsnorm.rms_norm(backend.put(np.full((2, 328), value, dtype)), eps=eps)
    assert_close(backend.get(y), np.ones((2, 328)), ulps=2)


@every_operation
@pytest.mark.parametrize("cols", [24, 4104])
@pytest.mark.sampled(2)
def test_extreme_rows_are_right_and_leave_the_others_their_bits(backend, operation, cols):
    magnitudes = np.array([1, 1e25, 1, 1e-25, 1e37, 1e-34, 1])[:, None]
    found = check(backend, Case((7, cols), operation, "float32", magnitude=magnitudes, options={"eps": 0.0}))
    usual = compute(backend, Case((7, cols), operation, "float32", options={"eps": 0.0}))
    assert all(same_bits(found[name][[0, 2, 6]], usual[name][[0, 2, 6]]) for name in ("y", "dx"))


def test_subnormal_input_is_not_flushed(backend):
    check(backend, Case((7, 24), dtype="float32", magnitude=1e-40))


@every_operation
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.sampled(2)
def test_a_bad_row_stays_in_its_row(backend, operation, poison):
    case = Case((21, 331), operation)
    arrays = case.arrays()
    clean = compute(backend, case, arrays)
    arrays["x"][4] = poison
    found = compute(backend, case, arrays)
    for name in ("y", "dx"):
        assert np.isnan(found[name][4].astype(np.float32)).all()
        assert same_bits(np.delete(found[name], 4, 0), np.delete(clean[name], 4, 0))


def test_the_offset_is_added_in_float32(backend):
    y = cupy_rmsnorm.rms_norm(backend.put(A.astype(BF16)), backend.put(np.full(4, 2**-8, BF16)), weight_offset=1)
    assert backend.get(y)[0].tolist() == [0.3671875, 0.734375, 1.1015625, 1.46875]


def test_a_float64_total_reaches_float16_through_float32(backend):
    just_above_a_tie, zero = np.float64([1 + 2**-11 + 2**-40]), np.float16([0])
    _, total = cupy_rmsnorm.add_rms_norm(backend.put(just_above_a_tie), backend.put(zero))
    assert backend.get(total).tolist() == [1]


def test_the_residual_gets_both_gradients(backend):
    ones = backend.put(np.ones_like(A))
    _, total, rstd = cupy_rmsnorm.add_rms_norm_forward(backend.put(A), backend.put(np.zeros_like(A)))
    gradients = cupy_rmsnorm.add_rms_norm_backward(ones, ones, total, rstd)
    for gradient in gradients[:2]:
        assert backend.get(gradient)[0].tolist() == near([1.2434, 1.1217, 1, 0.8783])


def test_a_large_mean_does_not_cancel_the_variance(backend):
    assert backend.get(cupy_rmsnorm.layer_norm(backend.put(40000 + A)))[0].tolist() == near(
        [-1.3416, -0.4472, 0.4472, 1.3416]
    )


@pytest.mark.parametrize(("dtype", "value"), [("f4", 1000.1), ("f4", 1000000.1), ("f4", 3e37), ("f8", 1e15 + 0.25)])
@pytest.mark.parametrize("cols", [768, 4099])
def test_a_constant_row_is_all_mean(backend, dtype, value, cols):
    x = backend.put(np.full((3, cols), value, dtype))
    y, mean, rstd = map(backend.get, cupy_rmsnorm.layer_norm_forward(x))
    assert not y.any() and (mean == np.dtype(dtype).type(value)).all() and rstd.tolist() == pytest.approx([1000] * 3)


def test_a_spread_of_a_few_last_places_survives_the_mean(backend):
    steps = np.random.default_rng(0).integers(0, 4, (6, 771))
    centres = np.float32([[1e6], [0], [1000.1], [-7e30], [3], [5e-30]])
    x = np.where(centres == 0, steps, centres + steps * np.spacing(centres)).astype(np.float32)
    exact = (x - x.mean(-1, float, keepdims=True)) / x.astype(float).std(-1, keepdims=True)
    y = backend.get(cupy_rmsnorm.layer_norm(backend.put(x), eps=0))
    assert_close(y, exact, ulps=4, atol=1e-6)
    assert same_bits(y[1:2], backend.get(cupy_rmsnorm.layer_norm(backend.put(x[1:2]), eps=0)))


def test_padding_lanes_do_not_count_towards_the_variance(backend):
    y = cupy_rmsnorm.layer_norm(backend.put(np.tile(np.float32([999, 1000, 1001]), 257)))
    assert backend.get(y).tolist() == near([-1.2247, 0, 1.2247] * 257)


def test_a_saturated_gate_gives_no_nan(backend):
    case = Case((2, 8), "gate_after", "float32")
    found = compute(backend, case, case.arrays() | {"gate": np.float32([[-1e4, -200, -90, 0, 90, 200, 1e4, 1e30]] * 2)})
    assert all(np.isfinite(values).all() for values in found.values())
    assert not found["y"][:, :2].any()


@every_operation
@pytest.mark.parametrize("cols", [1024, 40000])
@pytest.mark.sampled(4)
def test_the_emulator_gives_the_same_bits_in_any_order_of_threads(operation, cols):
    rows = 3 + 200_000 // cols
    case = Case((rows, cols), operation, bias="same", magnitude=np.resize([1, 1000], rows)[:, None])
    runs = []
    for seed in range(3):
        with Backend("emulator", seed=seed) as emulator:
            runs.append(compute(emulator, case))
    assert all(same_bits(run[name], runs[0][name]) for run in runs for name in run)


def test_a_very_wide_layer_norm_reads_x_once_for_its_statistics_unless_a_row_is_hard(kernel_device):
    """The rows are ordinary, far from zero, far from their own first columns, huge and tiny."""
    case = Case((5, 2**19 + 4), "layer", "float32", weight=None, options={"eps": 0.0})
    case.magnitude = np.array([[1], [1], [1], [1e25], [1e-25]])
    arrays = case.arrays()
    arrays["x"][1] += 1e5
    arrays["x"][2, :256] += 1e3
    with Backend("gpu" if kernel_device == "cuda" else "emulator") as backend:
        found = check(backend, case, arrays)
    far = arrays["x"][1].astype(np.float64)
    np.testing.assert_allclose(found["y"][1], (far - far.mean()) / far.std(), atol=1e-5)
    whole_rows = [
        each.variant for each in plan(problem(case.shape, False, "layer"), H100).launches if each.blocks > 5 * 64
    ]
    assert [each.kernel for each in whole_rows] == ["rms", "staged_forward"]
