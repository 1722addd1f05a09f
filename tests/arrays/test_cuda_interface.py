"""Objects that have only __cuda_array_interface__."""

import numpy as np
import pytest

import cupy_rmsnorm
from cupy_rmsnorm._arrays import kinds, streams
from cupy_rmsnorm._runtime.devices import HOST

from ..support.backends import installed


class Bare:
    def __init__(self, array, **changes):
        interface = getattr(array, "__cuda_array_interface__", None) or array.__array_interface__
        self.array, self.__cuda_array_interface__ = array, {**interface, **changes}


def wanted(x):
    return x / np.sqrt(np.mean(np.square(x), -1, keepdims=True) + 1e-6)


@pytest.fixture
def events(monkeypatch):
    """The emulator stands for the GPU. This has each wait of one stream for another, and each launch."""
    monkeypatch.setattr(kinds.InterfaceKind, "device", lambda *_: HOST)
    with installed("emulator") as device:
        monkeypatch.setattr(streams, "wait", lambda waiting, earlier, _: device.launched.append((waiting, earlier)))
        yield device.launched


def test_strides_and_streams(events):
    x = np.random.default_rng(0).standard_normal((6, 16), np.float32)
    np.testing.assert_allclose(cupy_rmsnorm.rms_norm(Bare(x)), wanted(x), rtol=1e-6)
    assert events == ["fused_forward"]
    out = Bare(np.zeros((6, 8), np.float32), stream=7)
    assert cupy_rmsnorm.rms_norm(Bare(x[:, ::2], stream=7), out=out) is out
    np.testing.assert_allclose(out.array, wanted(x[:, ::2]), rtol=1e-6)
    assert events[1:] == [(0, 7), "fused_forward", (7, 0)]


def test_refusals(events):
    x = np.ones((2, 8), np.float32)
    for given, message in (
        ({"x": Bare(x, mask=Bare(x))}, "x has a mask"),
        ({"x": Bare(x, typestr=">f4")}, "machine's order"),
        ({"x": Bare(x, typestr="<i4")}, "x has dtype int32"),
        ({"x": Bare(x, data=(0, False))}, "no memory"),
        ({"x": Bare(x), "out": Bare(x, data=(x.ctypes.data, True))}, "out is read-only"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            cupy_rmsnorm.rms_norm(**given)
    assert not events


@pytest.mark.gpu
def test_work_on_the_arrays_own_stream_is_ordered_both_ways():
    import cupy as cp

    x, out, own = (
        cp.zeros((4096, 4096), cp.float32),
        cp.zeros((4096, 4096), cp.float32),
        cp.cuda.Stream(non_blocking=True),
    )
    cupy_rmsnorm.rms_norm(Bare(x), out=Bare(out))  # compiles
    cp.cuda.Device().synchronize()
    with own:
        for _ in range(200):
            x += 1
    cupy_rmsnorm.rms_norm(Bare(x, stream=own.ptr), eps=120_000, out=Bare(out, stream=own.ptr))
    with own:
        assert cp.abs(out - 0.5).max().item() < 1e-6


@pytest.mark.gpu
def test_numbas_arrays():
    cuda = pytest.importorskip("numba.cuda")
    x, stream = np.random.default_rng(0).standard_normal((64, 256), np.float32), cuda.stream()
    out = cuda.device_array_like(x, stream=stream)
    cupy_rmsnorm.rms_norm(cuda.to_device(x, stream), out=out)
    found = out.copy_to_host(stream=stream)
    stream.synchronize()
    for each in (found, cupy_rmsnorm.rms_norm(cuda.to_device(x)).get()):
        np.testing.assert_allclose(each, wanted(x), rtol=1e-6)
