"""The planner, and the promise that its choices change no bit of a row."""

import dataclasses

import numpy as np
import pytest

from cupy_rmsnorm._plan.planner import plan

from ..support.backends import H100, LIMITS, Backend
from ..support.oracle import OPERATIONS, Case, compute, same_bits
from ..support.problems import problem


def kernels(*arguments, gpu=H100, **options):
    return [launch.variant.kernel for launch in plan(problem(*arguments, **options), gpu).launches]


def variants(rows, cols, gpu, operation="plain"):
    plans = [plan(problem((rows, cols), backward, operation), gpu) for backward in (False, True)]
    return tuple(launch.variant for each in plans for launch in each.launches)


def test_which_kernels_run():
    assert kernels((16384, 4096)) == kernels((8, 65536)) == ["fused_forward"]
    assert kernels((16384, 4096), True) == ["fused_backward", "gamma_beta_backward"]
    assert kernels((32, 4096), True) == ["short_backward"]
    assert kernels((4, 1 << 24)) == ["rms", "row_totals", "staged_forward"]
    assert kernels((4, 1 << 24), True) == ["internal_gradient", "row_totals", "staged_backward"]
    assert kernels((8, 65536), gpu=dataclasses.replace(H100, **LIMITS["sm75"])) == [
        "rms",
        "row_totals",
        "staged_forward",
    ]


@pytest.mark.parametrize("cols", [128, 1024, 4096, 4099, 8192, 65536])
def test_the_workspace_does_not_grow_with_the_rows(cols):
    assert plan(problem((1 << 20, cols)), H100).workspace_bytes == 0
    sizes = {plan(problem((rows, cols), True), H100).workspace_bytes for rows in (1 << 14, 1 << 17, 1 << 20)}
    assert len(sizes) == 1 and sizes.pop() < 5 << 20


@pytest.mark.parametrize("tokens", [1, 2, 4, 8, 32])
def test_a_weight_for_each_few_tokens_takes_no_large_workspace(tokens):
    shape = (32768 // tokens, tokens, 1152)
    grouped = problem(shape, True, "layer", weight_shape=(shape[0], 1, 1152), bias_shape=(1152,))
    assert plan(grouped, H100).workspace_bytes <= 32768 * 1152 * 2 // 8


@pytest.mark.parametrize("shape", [(2, 16384, 1, 1152), (16384, 2, 1, 1152), (64, 128, 4, 1152), (2, 128, 1, 1 << 18)])
@pytest.mark.parametrize("varying", [0, 1])
def test_nor_does_a_bias_for_each_sample_or_position_beside_it(shape, varying):
    bias = tuple(n if axis in (varying, 3) else 1 for axis, n in enumerate(shape))
    mixed = problem(shape, True, "layer", weight_shape=(*shape[:2], 1, shape[3]), bias_shape=bias)
    assert plan(mixed, H100).workspace_bytes <= np.prod(shape) * 2 // 4


@pytest.mark.parametrize("cols", [128, 4096, 4099, 32768])
def test_row_counts_share_a_few_kernels(cols):
    counts = {*range(1, 600, 7), *np.geomspace(600, 1 << 22, 100).astype(int).tolist()}
    assert len({variant for rows in counts for variant in variants(rows, cols, H100)}) <= 12


@pytest.mark.parametrize(
    ("operation", "cols"), [*((name, 1024) for name in OPERATIONS), ("plain", 96), ("plain", 4099)]
)
@pytest.mark.sampled(5)
def test_a_row_has_the_same_bits_on_both_sides_of_every_threshold(fused, operation, cols):
    most, limits = (12 << 20 if fused.on_gpu else 120_000) // cols, fused.device.limits
    counts = {1, most}

    def add_thresholds(low, high):
        if variants(low, cols, limits, operation) != variants(high, cols, limits, operation):
            counts.update((low, high) if high == low + 1 else ())
            for pair in ((low, (low + high) // 2), ((low + high) // 2, high)) * (high > low + 1):
                add_thresholds(*pair)

    add_thresholds(1, most)
    assert len(counts) > 4
    case = Case((most, cols), operation)
    arrays = case.arrays()
    whole = compute(fused, case, arrays)
    for rows in counts:
        part = compute(fused, case, {name: a[-rows:] if np.ndim(a) == 2 else a for name, a in arrays.items()})
        assert same_bits(part["y"], whole["y"][-rows:]) and same_bits(part["dx"], whole["dx"][-rows:]), rows


@pytest.mark.parametrize("place", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("operation", "cols"), [*((name, 1160) for name in OPERATIONS), ("plain", 40000)])
@pytest.mark.sampled(2)
def test_every_path_gives_the_same_bits(place, operation, cols):
    runs, case = [], Case((5, cols), operation)
    arrays = case.arrays()
    arrays["x"][1:3] += 50  # far from zero, where a centred norm refines its mean
    for limits in LIMITS:
        with Backend(f"{place}-{limits}") as backend:
            runs.append(compute(backend, case, arrays))
    assert all(same_bits(run[name], runs[0][name]) for run in runs for name in ("y", "rstd", "dx"))


@pytest.mark.parametrize("place", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_looking_ahead_at_an_odd_width_changes_no_bit(place):
    case, runs = Case((300, 4099)), []
    for bytes_per_second in (0.0, 1e13):
        with Backend(place) as backend:
            limits = dataclasses.replace(backend.device.limits, l2_bytes=1 << 20, bytes_per_second=bytes_per_second)
            backend.device.limits = limits
            assert dict(variants(*case.shape, limits)[0].constants)["kLooksAhead"] == bool(bytes_per_second)
            runs.append(compute(backend, case, case.arrays()))
    assert all(same_bits(runs[0][name], runs[1][name]) for name in ("y", "rstd", "dx"))
