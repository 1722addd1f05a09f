"""Machines that the tests do not have, behind a made-up driver or torch."""

import ctypes
import sys
from types import SimpleNamespace

import pytest

from cupy_rmsnorm._runtime import compiler, driver


@pytest.mark.parametrize(("status", "wanted"), [(0, 7), (912, 0), (1, None)])
def test_a_cluster_size_that_the_gpu_lacks_costs_only_the_clusters(monkeypatch, status, wanted):
    def occupancy(count, function, config):
        count._obj.value = 7
        return status

    library = SimpleNamespace(cuOccupancyMaxActiveClusters=occupancy, cuGetErrorString=lambda *_: 0)
    monkeypatch.setattr(driver, "library", lambda: library)
    arguments = ctypes.c_void_p(), driver.launch_config(8, 32, 0, None)
    if wanted is None:
        with pytest.raises(RuntimeError, match="failed with CUDA error 1"):
            driver.active_clusters(*arguments)
    else:
        assert driver.active_clusters(*arguments) == wanted


@pytest.mark.parametrize(("arch", "too_old", "enough"), [(90, (12, 0), (12, 1)), (120, (12, 6), (12, 8))])
def test_an_old_nvrtc_is_named(monkeypatch, arch, too_old, enough):
    nvrtc = SimpleNamespace(getVersion=iter([enough, too_old]).__next__)
    monkeypatch.setattr(compiler, "cupy", lambda: SimpleNamespace(cuda=SimpleNamespace(nvrtc=nvrtc)))
    compiler.check_compiler(arch)
    with pytest.raises(RuntimeError, match=f"sm_{arch} needs NVRTC 12.{enough[1]} or later"):
        compiler.check_compiler(arch)


@pytest.mark.parametrize(
    ("cuda", "wanted"), [("11.8", "first install a torch for CUDA 12.1"), ("12.6", "cupy-cuda12x")]
)
def test_the_install_hint_follows_torchs_cuda(monkeypatch, cuda, wanted):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(version=SimpleNamespace(cuda=cuda)))
    assert wanted in compiler.install_hint()
