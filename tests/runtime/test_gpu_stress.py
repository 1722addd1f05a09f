"""What only a real GPU shows: size, streams, graphs, threads, processes and memory."""

import concurrent.futures
import os
import resource
import subprocess
import sys

import numpy as np
import pytest
import torch

import cupy_rmsnorm
from cupy_rmsnorm import reference
from cupy_rmsnorm._arrays.kinds import to_numpy
from cupy_rmsnorm._runtime import compiler, devices
from cupy_rmsnorm.testing import assert_close
from cupy_rmsnorm.torch import rms_norm

from ..support.backends import CAPTURE_MODE, installed
from ..support.oracle import OPERATIONS, assert_within_bounds, run

pytestmark = pytest.mark.gpu
huge = pytest.mark.xdist_group("huge")  # one at a time, since each takes up to 25 GB


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


@pytest.fixture(autouse=True)
def give_memory_back():
    yield
    torch.cuda.empty_cache()


@huge
@pytest.mark.parametrize("limits", ["", "staged"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_more_than_two_to_the_31_elements(limits, operation):
    x, weight = randn(524289, 4096), randn(4096)
    dy = torch.zeros_like(x)  # so that only the last rows count towards dweight
    dy[-2:] = randn(2, 4096)
    arrays = {"x": x, "weight": weight, "dy": dy}
    arrays |= {"add": {"residual": dy, "dtotal": x}, "plain": {}, "layer": {}}.get(operation, {"gate": x})

    def last_rows(tensors):
        return {name: to_numpy(name, each[-2:] if len(each) == len(x) else each) for name, each in tensors.items()}

    with installed(f"gpu-{limits}"):
        assert_within_bounds(last_rows(run(cupy_rmsnorm, operation, arrays)), operation, last_rows(arrays))
        whole, tail = (cupy_rmsnorm.rms_norm_fp8(each, weight, block_size=128) for each in (x, x[-2:]))
    assert torch.equal(whole.data[-2:].float(), tail.data.float()) and torch.equal(whole.scale[-2:], tail.scale)


@huge
@pytest.mark.parametrize("axis", [0, 1])
def test_more_than_two_to_the_31_rows_or_columns(axis):
    x = torch.ones((1 << 31) + 8, 1, dtype=torch.bfloat16, device="cuda")
    x[-1] = -2
    y, rstd = cupy_rmsnorm.rms_norm_forward(x, axis=axis)
    assert y[-2:, 0].tolist() == [1, -2 if axis == 0 else -1] and rstd[-1].item() == pytest.approx(0.5 if axis else 1)
    del y
    assert cupy_rmsnorm.rms_norm_backward(x[:1].expand_as(x), x, rstd, axis=axis).dx[-1].item() == pytest.approx(
        3 if axis == 0 else 0, abs=1e-5
    )


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("shape", [(200_000, 1024), (1000, 32768)])
def test_a_hundred_runs_give_the_same_bits(operation, shape):
    x = randn(*shape)
    x[1::2] *= 1000
    others = ["dy", "residual", "dtotal", *["gate"] * operation.startswith("gate")]
    arrays = {"x": x, "weight": randn(shape[1]), **dict.fromkeys(others, randn(*shape))}
    first = run(cupy_rmsnorm, operation, arrays)
    for _ in range(100):
        assert all(torch.equal(result, first[name]) for name, result in run(cupy_rmsnorm, operation, arrays).items())


def test_a_batch_and_its_chunks_give_the_same_bits():
    x, dy, weight = randn(4096, 4096), randn(4096, 4096), randn(4096)
    whole = run(cupy_rmsnorm, "plain", {"x": x, "dy": dy, "weight": weight})
    for size in (1, 255, 256):
        chunks = zip(x.split(size), dy.split(size), strict=True)
        parts = [run(cupy_rmsnorm, "plain", {"x": a, "dy": b, "weight": weight}) for a, b in chunks]
        assert all(torch.equal(torch.cat([part[name] for part in parts]), whole[name]) for name in ("y", "dx"))


@pytest.mark.parametrize("shape", [(4, 1024), (1024, 4096), (300, 32768), (3, 1 << 20)])
def test_a_chain_of_dependent_launches(shape):
    """Each call reads, as x and as weight, what the last one wrote."""
    start = randn(*shape)

    def chain(pause=lambda: None):
        x, weight = start, start[-1]
        for _ in range(12):
            y, rstd = cupy_rmsnorm.rms_norm_forward(x, weight, weight_offset=1)
            pause()
            dx, dweight, _ = cupy_rmsnorm.rms_norm_backward(y, x, rstd, y[-1], weight_offset=1)
            pause()
            weight = cupy_rmsnorm.rms_norm(dweight, weight_offset=0, eps=1e3)
            pause()
            x = cupy_rmsnorm.add_rms_norm(dx, y)[0]
            pause()
        return x

    wanted = chain(torch.cuda.synchronize)
    assert wanted.isfinite().all()
    torch.cuda._sleep(100_000_000)  # so that the launches queue up and overlap
    assert torch.equal(chain(), wanted)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=CAPTURE_MODE):
        found = chain()
    for _ in range(20):
        graph.replay()
        assert torch.equal(found, wanted)


def test_cupy_runs_on_its_current_stream_and_in_its_graphs():
    cupy, values = compiler.cupy(), np.float32([[1, 2, 3, 4]])
    x, source = cupy.asarray(0 * values), cupy.asarray(values)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy_rmsnorm.rms_norm(x)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(100_000_000)
        x.data.copy_from_device_async(source.data, x.nbytes)
        y = cupy_rmsnorm.rms_norm(x)
        assert not stream.done
        assert_close(y, reference.rms_norm(values), ulps=2)
        stream.begin_capture()
        cupy_rmsnorm.rms_norm(x, out=y)
        graph = stream.end_capture()
        x.set(-values)
        graph.launch(stream)
        assert_close(y, reference.rms_norm(-values), ulps=2)


def test_a_cupy_graph_owns_its_workspace():
    cupy, x = compiler.cupy(), np.random.default_rng(0).normal(size=(2048, 1024)).astype(np.float32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, weight = cupy.asarray(x), cupy.asarray(x[0])
        y, rstd = cupy_rmsnorm.rms_norm_forward(x, weight)
        wanted = cupy_rmsnorm.rms_norm_backward(y, x, rstd, weight).dweight.get()
        stream.begin_capture()
        gradients = cupy_rmsnorm.rms_norm_backward(y, x, rstd, weight)
        graph = stream.end_capture()
        zeros = [cupy.zeros(size, np.uint8) for size in [1 << 22, 1 << 19, 1 << 16, 1 << 12] * 16]
        for _ in range(2):
            graph.launch(stream)
        assert not any(each.get().any() for each in zeros) and (gradients.dweight.get() == wanted).all()


def test_eight_threads_on_their_own_streams():
    def work(number):
        cols = 1234 + 8 * (number % 3)  # widths that no other test has compiled, shared between threads
        with torch.cuda.stream(torch.cuda.Stream()):
            x, weight = randn(700, cols).requires_grad_(), randn(cols).requires_grad_()
            results = [
                (y := rms_norm(x, (cols,), weight, 1e-6), *torch.autograd.grad(y, (x, weight), y)) for _ in range(50)
            ]
            assert_close(results[0][0], reference.rms_norm(x, weight))
            return all(torch.equal(a, b) for result in results for a, b in zip(result, results[0], strict=True))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_a_hundred_thousand_row_counts_keep_memory_flat():
    x, weight = randn(100_000, 8), randn(8)

    def state_after(counts):
        for rows in counts:
            rms_norm(x[:rows], (8,), weight)
        peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return len(devices.device(0).kernels), torch.cuda.memory_allocated(), peak_kilobytes

    early = state_after([*range(1, 10_000), 100_000])
    late = state_after(range(10_000, 100_000))
    assert late[:2] == early[:2] and late[2] - early[2] < 20_000


def test_it_recovers_after_running_out_of_memory():
    cupy, row = compiler.cupy(), randn(1, 4096)
    with pytest.raises(torch.OutOfMemoryError):
        rms_norm(row.expand(1 << 27, 4096), (4096,))
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy_rmsnorm.rms_norm(cupy.broadcast_to(cupy.from_dlpack(row), (1 << 27, 4096)))
    assert_close(rms_norm(row, (4096,), eps=1e-6), reference.rms_norm(row))
    assert_close(cupy_rmsnorm.rms_norm(cupy.from_dlpack(row)), reference.rms_norm(row))


def test_only_results_and_a_fixed_workspace_are_allocated():
    extra = []
    for rows in (8192, 81920):
        x, weight, dy = randn(rows, 4096).requires_grad_(), randn(4096).requires_grad_(), randn(rows, 4096)

        def peak(call):
            torch.cuda.reset_peak_memory_stats()
            before, result = torch.cuda.memory_stats()["requested_bytes.all.current"], call()
            return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before, result

        used, y = peak(lambda: rms_norm(x, (4096,), weight))  # noqa: B023
        assert used == x.nbytes + 4 * rows
        extra.append(peak(lambda: torch.autograd.grad(y, (x, weight), dy))[0] - x.nbytes - weight.nbytes)  # noqa: B023
    assert extra[0] == extra[1] < 4 << 20


EVERY_DTYPE = """
import numpy as np, cupy_rmsnorm
from cupy_rmsnorm._runtime import compiler
from cupy_rmsnorm._spec import dtypes
for dtype in dtypes.FLOATS:
    x = np.array([1, 2, 3, 4], dtypes.numpy_dtype(dtype))
    y = cupy_rmsnorm.rms_norm(compiler.cupy().asarray(x))
    cupy_rmsnorm.testing.assert_close(y, cupy_rmsnorm.reference.rms_norm(x), ulps=2)
"""
FIRST_BACKWARD = """
import threading, torch, cupy_rmsnorm.torch as ours
x, ones, found = torch.tensor([1.0, 2, 3, 4], device="cuda", requires_grad=True), torch.ones(4, device="cuda"), []
thread = threading.Thread(target=lambda: found.append(ours.rms_norm(x, (4,), eps=1e-6)))
thread.start(), thread.join()
found[0].backward(ones)
assert [round(value, 4) for value in x.grad.tolist()] == [0.2434, 0.1217, 0, -0.1217]
"""
FIRST_CALLS_CAPTURED = """
import torch, cupy_rmsnorm.torch as ours
with torch.cuda.stream(side := torch.cuda.Stream()):
    x, ones = torch.tensor([1.0, 2, 3, 4], device="cuda", requires_grad=True), torch.ones(4, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        (dx,) = torch.autograd.grad(ours.rms_norm(x, (4,), eps=1e-6), x, ones)
    graph.replay()
    assert [round(value, 4) for value in dx.tolist()] == [0.2434, 0.1217, 0, -0.1217]
"""
# The process ends while a thread of ours waits to release another library's array.
ENDS_WITH_WORK_PENDING = """
import torch, cupy_rmsnorm
class Foreign:
    tensor = torch.ones(4, device="cuda")
    __dlpack__, __dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__
cupy_rmsnorm.rms_norm(Foreign())
for _ in range(300):
    torch.cuda._sleep(5_000_000)
    cupy_rmsnorm.rms_norm(Foreign())
"""


def start(program, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", program], env=os.environ | environment, stderr=subprocess.PIPE, text=True
    )


def test_fresh_processes(tmp_path):
    processes = [start(EVERY_DTYPE, CUPY_CACHE_DIR=str(tmp_path), CUDA_PATH="", CUDA_HOME="") for _ in range(4)]
    # Even root can neither write into the first folder nor make the second.
    processes += [start(EVERY_DTYPE, CUPY_CACHE_DIR=folder) for folder in ("/proc", "/proc/missing")]
    for process in [*processes, *map(start, (FIRST_BACKWARD, FIRST_CALLS_CAPTURED, ENDS_WITH_WORK_PENDING))]:
        errors = process.communicate()[1]
        assert process.returncode == 0, errors
    assert list(tmp_path.iterdir())


@huge
@pytest.mark.parametrize("channel_axis", [1, 2])
def test_a_group_norm_of_more_than_two_to_the_31_elements(channel_axis):
    """Its values repeat along the positions, so one period has the same statistics."""
    period, repeats = 4096, (1 << 31) // (32 * 4096) + 1
    small = [randn(1, 32, period).movedim(1, channel_axis).contiguous() for _ in range(2)]
    along, weight = 3 - channel_axis, randn(32)

    def results(x, dy):
        options = {"channel_axis": channel_axis, "post_activation": "silu"}
        y, *statistics = cupy_rmsnorm.group_norm_forward(x, 4, weight, **options)
        dx, dweight, _ = cupy_rmsnorm.group_norm_backward(dy, x, 4, *statistics, weight, **options)
        ends = [each.narrow(along, x.size(along) - period, period).float() for each in (y, dx)]
        return *ends, dweight.float() / x.size(along)

    large = [each.repeat([repeats if axis == along else 1 for axis in range(3)]) for each in small]
    torch.testing.assert_close(results(*large), results(*small), rtol=0.01, atol=1e-4)
