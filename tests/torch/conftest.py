import pytest


@pytest.fixture
def graphs(monkeypatch):
    """Those that have been captured."""
    from cupy_rmsnorm.torch._patch.capture import tracing

    seen, fuse = [], tracing.fuse
    monkeypatch.setattr(tracing, "fuse", lambda graph, **options: seen.append(graph) or fuse(graph, **options))
    return seen
