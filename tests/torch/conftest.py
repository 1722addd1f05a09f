import threading

import pytest
import torch
from torch.utils._pytree import tree_leaves


@pytest.fixture
def graphs(monkeypatch):
    """Those that have been captured."""
    from cupy_rmsnorm.torch._patch.capture import tracing

    seen, fuse = [], tracing.fuse
    monkeypatch.setattr(tracing, "fuse", lambda graph, **options: seen.append(graph) or fuse(graph, **options))
    return seen


class CpuLane:
    """Stands in for CUDA graphs: a replay reads and writes the very memory that its recording did."""

    def __init__(self, device, stream):
        self.lock = threading.Lock()

    def random_offset(self):
        return hash(torch.get_rng_state().numpy().tobytes())

    def record(self, function, arguments):
        arguments = [each.data if isinstance(each, torch.Tensor) else each for each in arguments]
        results = function(*arguments)

        def replay():
            for kept, new in zip(*map(tree_leaves, (results, function(*arguments))), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

        return replay, results


@pytest.fixture
def replay_device(kernel_device, monkeypatch):
    from cupy_rmsnorm.torch._patch.capture import replay

    replay._recent_threads.clear()
    if kernel_device == "cpu":
        monkeypatch.setattr(replay, "Lane", CpuLane)
        monkeypatch.setattr(replay, "can_replay", lambda device: True)
    return kernel_device
