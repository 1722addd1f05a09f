"""One prepared call serves every row count: what it launches, what it compiles and what it remembers."""

import itertools
import logging
import math
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupy_rmsnorm
import cupy_rmsnorm.torch as ours
from cupy_rmsnorm._arrays.run import prepared
from cupy_rmsnorm._runtime import devices

from ..support.backends import Backend
from ..support.oracle import Case, check


def blank(*shape):
    """Nothing reads or writes it, so its pages are never made."""
    return torch.empty(shape, dtype=torch.bfloat16)


def train(x, weight):
    y = ours.rms_norm(x.requires_grad_(), x.shape[-1:], weight)
    torch.autograd.grad(y, (x, weight), torch.empty_like(y))


VIEWS = [
    lambda a, b: blank(a, b, 64),
    lambda a, b: blank(b, a, 64).transpose(0, 1),
    lambda a, b: blank(a, b + 1, 64)[:, 1:],
    lambda a, b: blank(a, 9, 64)[:, :b],
    lambda a, b: blank(a, b, 192)[..., 64:128],
    lambda a, b: blank(a, b, 64 + a)[..., :64],
    lambda a, b: blank(a, 64, b).mT,
    lambda a, b: blank(1, b, 64).expand(a, b, 64),
    lambda a, b: blank(999).as_strided((a, b, 64), (16, 8, 1)),
]


def test_a_launch_does_not_depend_on_the_calls_before_it(recorder):
    weight = blank(64).requires_grad_()

    def launches(view, a, b):
        recorder.launches.clear()
        train(VIEWS[view](a, b), weight)
        return list(recorder.launches)

    sizes = st.sampled_from([0, 1, 2, 3, 8, 9])

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(st.lists(st.tuples(st.integers(0, len(VIEWS) - 1), sizes, sizes), min_size=8, max_size=8))
    def compare(calls):
        in_turn = [launches(*call) for call in calls]
        for call, found in zip(calls, in_turn, strict=True):
            devices.clear_caches()
            assert launches(*call) == found, call

    compare()


@pytest.mark.parametrize("layout", ["dense", "padded", "ragged", "transposed", "rows_swapped"])
@pytest.mark.sampled(2)
def test_later_lengths_are_right(fused, layout):
    for shape in (2, 5, 40), (3, 70, 40), (1, 7, 40), (9, 2, 40), (4, 1, 40):
        check(fused, Case(shape, "add", layouts={"all": layout}))


def test_a_later_call_is_still_checked(recorder):
    for rows in (3, 4):
        ours.add_rms_norm(blank(rows, 8), blank(rows, 8), 8)
    with pytest.raises(ValueError, match=r"residual has shape \(4, 8\)"):
        ours.add_rms_norm(blank(3, 8), blank(4, 8), 8)
    with pytest.raises(ValueError, match=r"normalized_shape is \(8,\)"):
        ours.add_rms_norm(blank(3, 16), blank(3, 16), 8)
    with pytest.raises(ValueError, match="blocks; the limit is 2147483647"):
        ours.rms_norm(blank(1, 4096).expand(1 << 32, 4096), 4096)
    assert len(recorder.launches) == 2


@pytest.mark.parametrize("cols", [128, 1024, 4099])
def test_after_warm_up_no_length_compiles(recorder, cols):
    weight = blank(cols).requires_grad_()

    def step(batch, tokens):
        train(blank(batch, tokens, cols), weight)
        with torch.no_grad():
            ours.rms_norm(blank(batch, tokens, 3, cols)[:, :, :2], cols, weight)
        cupy_rmsnorm.rms_norm(np.empty((batch, tokens, cols), np.float32))

    step(2, 100)  # a call that is already prepared is warmed up too
    cold = set(recorder.compiled)
    with cupy_rmsnorm.warm_up():
        (thread := threading.Thread(target=step, args=(2, 100))).start()
        thread.join()
    warm = set(recorder.compiled)
    for tokens in {math.ceil(n) for n in np.geomspace(1, (1 << 25) // cols, 60)}:
        step(1, tokens), step(2, tokens)
    assert cold < warm == recorder.compiled


def test_warm_up_compiles_in_parallel_and_raises_what_a_compilation_raised(recorder, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    caller, both, kernel = threading.current_thread(), threading.Barrier(2, timeout=60), recorder.kernel
    arrivals = itertools.count()

    def compile_slowly(variant):
        if threading.current_thread() is caller:
            return kernel(variant)
        if next(arrivals) < 2:
            both.wait()
        raise OSError("no space left")

    recorder.kernel = compile_slowly
    with pytest.raises(OSError, match="no space left"), cupy_rmsnorm.warm_up():
        train(blank(100, 1024), blank(1024).requires_grad_())


def test_memory_stays_flat_over_many_lengths(recorder):
    x, weight = blank(1, 8).expand(30_000, 8), blank(8)

    def traced_after(counts):
        for rows in counts:
            ours.rms_norm(x[:rows], 8, weight)
            recorder.launches.clear()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = traced_after(range(1, 2000)), traced_after(range(2000, 30_000))
    finally:
        tracemalloc.stop()
    assert late - early < 300_000


def test_the_cache_of_prepared_calls_is_bounded(recorder, monkeypatch):
    monkeypatch.setattr(devices, "CACHE_ENTRIES", 16)
    for eps in range(50):
        cupy_rmsnorm.rms_norm(np.ones((2, 4)), eps=eps)
    assert len(prepared) == 16


@pytest.mark.parametrize("place", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_log_tells_of_new_plans_only(place, caplog):
    with Backend(place) as backend, caplog.at_level(logging.DEBUG, "cupy_rmsnorm"):
        for rows in (3, 4, 3):
            cupy_rmsnorm.rms_norm(backend.put(np.ones((rows, 52), np.float32)))
    planned, *compiled = caplog.messages
    assert planned.startswith("planned y for 3 rows of [52] float32 in ") and "ms: fused_forward, from " in planned
    assert [text.startswith("compiled or loaded fused_forward (x float32") for text in compiled] == [True] * (
        place == "gpu"
    )
