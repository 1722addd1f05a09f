import collections
import gc
import os
import re

import pytest

from cupy_rmsnorm._runtime import devices

from .support.backends import H100, Backend, has_gpu, installed
from .support.emulator import LaunchLog

# JAX would otherwise take most of the GPU's memory in every worker.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("OMP_NUM_THREADS", "1")


def _on(*names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * name.startswith("gpu")) for name in names]


KERNELS = ("emulator", "emulator-staged", "gpu", "gpu-staged", "gpu-sm75")


@pytest.fixture(params=_on("numpy", *KERNELS))
def backend(request):
    with Backend(request.param) as backend:
        yield backend


@pytest.fixture(params=_on("emulator", "emulator-sm75", "gpu", "gpu-sm75"))
def fused(request):
    with Backend(request.param) as backend:
        yield backend


@pytest.fixture(params=_on("numpy", "gpu"))
def native(request):
    """For tests of the Python around the kernels."""
    with Backend(request.param) as backend:
        yield backend


@pytest.fixture(params=_on("formula", "emulator", "gpu"))
def device(request):
    """A torch device. CPU tensors take the torch formula, unless the emulator is there to run kernels on them."""
    import torch

    torch.manual_seed(0)
    with installed(request.param):
        yield "cuda" if request.param == "gpu" else "cpu"


@pytest.fixture(params=_on("emulator", "gpu"))
def kernel_device(request):
    import torch

    torch.manual_seed(0)
    with installed(request.param):
        yield "cuda" if request.param == "gpu" else "cpu"


@pytest.fixture
def fp8_device(kernel_device, monkeypatch):
    from .support.torch_operations import scaled_mm

    if kernel_device == "cpu":
        monkeypatch.setattr("torch._scaled_mm", scaled_mm)
    return kernel_device


@pytest.fixture
def recorder(monkeypatch):
    with installed("numpy"):
        monkeypatch.setitem(devices.devices, devices.HOST, device := LaunchLog(H100))
        yield device


def _sampling(item):
    """Returns the group that a test case is counted in, and a number n.

    `make test` runs every n-th case of a group and leaves the others to `make test-thorough`. That saves compiling
    their kernels, which takes most of the time.
    """
    if "gpu" in item.name or "numpy" in item.name:
        return None, 1
    if other_limits := re.search("emulator-(staged|sm75)", item.name):  # these repeat the plain emulator's cases
        return (item.module, other_limits[0]), 7
    mark = item.get_closest_marker("sampled")
    return (item.function, "emulator" in item.name), mark.args[0] if mark else 1


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    gc.freeze()  # else every collection walks all that torch, JAX and transformers have imported
    # Tracing makes many small objects, and is a tenth faster if they are collected less often.
    # On a GPU that would keep dropped models in memory that the workers share.
    if not has_gpu():
        gc.set_threshold(100_000)
    seen = collections.Counter()
    for item in items:
        group, step = _sampling(item)
        if seen[group] % step:
            item.add_marker("thorough")
        seen[group] += 1
    left_out = {name for name in ("download", "thorough") if name not in config.option.markexpr}
    left_out |= set() if has_gpu() else {"gpu"}
    dropped = [item for item in items if any(map(item.get_closest_marker, left_out))]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if not any(map(item.get_closest_marker, left_out))]


def pytest_terminal_summary(terminalreporter):
    ran = collections.Counter()
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        on_emulator = "emulator" in report.nodeid
        ran["GPU" if "gpu" in report.keywords else "CPU emulator" if on_emulator else "NumPy and host only"] += 1
    counts = ", ".join(f"{place}: {ran[place]}" for place in ("NumPy and host only", "CPU emulator", "GPU"))
    terminalreporter.write_line(f"Tests that ran. {counts}" + ("" if has_gpu() else " (there is no GPU here)"))
