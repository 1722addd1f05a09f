import contextlib

import pytest
import torch

from ..support import cpu_graphs
from ..support.backends import installed


@pytest.fixture
def graphs(monkeypatch):
    """Those that have been captured."""
    from cupy_rmsnorm.torch._capture import tracing

    seen, fuse = [], tracing.fuse
    monkeypatch.setattr(tracing, "fuse", lambda graph, **options: seen.append(graph) or fuse(graph, **options))
    return seen


@pytest.fixture
def replay_device(kernel_device):
    """For replayed steps with fused blocks. On the CPU, a stand-in captures and launches."""
    with cpu_graphs.installed() if kernel_device == "cpu" else contextlib.nullcontext():
        yield kernel_device


@pytest.fixture(params=["formula", pytest.param("gpu", marks=pytest.mark.gpu)])
def quick_replay_device(request):
    """The same with no kernels on the CPU, where no block is then traced."""
    torch.manual_seed(0)
    with installed(request.param), contextlib.nullcontext() if request.param == "gpu" else cpu_graphs.installed():
        yield "cuda" if request.param == "gpu" else "cpu"
