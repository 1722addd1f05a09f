"""Arrays of other libraries."""

import ctypes
import gc
import time
import weakref

import numpy as np
import pytest
import torch

from cupy_rmsnorm import reference, rms_norm, rms_norm_backward, rms_norm_forward, rms_norm_fp8
from cupy_rmsnorm._runtime import compiler, driver
from cupy_rmsnorm.testing import assert_close

from ..support.foreign import Foreign
from ..support.oracle import same_bits

X = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)
DELAY = 100_000_000  # GPU cycles


@pytest.mark.parametrize("options", [{}, {"versioned": False}, {"byte_offset": 48}], ids=str)
@pytest.mark.parametrize("layout", ["dense", "reversed"])
def test_capsules(native, options, layout):
    y = rms_norm(Foreign(native.put(X, layout), **options), Foreign(native.put(X[0], layout), **options))
    assert_close(native.get(y), reference.rms_norm(X, X[0]), ulps=3)


def test_only_a_capsule_that_says_it_is_writable_is_written(native):
    target = native.put(np.zeros_like(X))
    frozen = np.zeros_like(X)
    frozen.flags.writeable = False
    for out in [Foreign(target, versioned=False), *[Foreign(frozen)] * (not native.on_gpu)]:
        with pytest.raises(ValueError, match="out is read-only"):
            rms_norm(native.put(X), out=out)
    assert not native.get(target).any()
    out = Foreign(target)
    assert rms_norm(native.put(X), out=out) is out
    assert_close(native.get(target), reference.rms_norm(X), ulps=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tensors_come_back_as_tensors(device, dtype):
    x = torch.tensor(X, dtype=dtype, device=device).t().contiguous().t()
    y, rstd = rms_norm_forward(x, x[0])
    gradients = rms_norm_backward(x, x, rstd, x[0])
    assert all(type(each) is torch.Tensor and each.device == x.device for each in (y, rstd, *gradients[:2]))
    assert y.stride() == x.stride() and y._base is None
    assert_close(y, reference.rms_norm(x, x[0]), ulps=3)
    assert_close(gradients.dx, reference.rms_norm_backward(x, x, rstd, x[0]).dx, ulps=3, atol=1e-5)
    assert_close(rms_norm(torch._neg_view(x)), -reference.rms_norm(x), ulps=3)
    assert rms_norm_fp8(x).data.dtype == torch.float8_e4m3fn


def test_a_tensor_that_needs_a_gradient_is_sent_to_the_adapter():
    weight = torch.ones(64, requires_grad=True)
    with pytest.raises(TypeError, match=r"weight needs a gradient; use cupy_rmsnorm\.torch"):
        rms_norm(torch.tensor(X), weight)
    with torch.no_grad():
        assert same_bits(rms_norm(X, weight), rms_norm(X))


def test_autograd_notices_a_write_to_a_tensor_that_it_saved():
    saved = torch.tensor(X)
    loss = (saved * torch.ones(64, requires_grad=True)).sum()
    rms_norm(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_jax(platform):
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices(platform)[0]):
        x = jax.numpy.asarray(np.tile(X, 2), "bfloat16")
        y, rstd = rms_norm_forward(x, x[0])
        dx = rms_norm_backward(x, x, rstd, x[0]).dx
        assert isinstance(y, jax.Array) and y.devices() == dx.devices() == x.devices()
        assert_close(y, reference.rms_norm(x, x[0]))
        assert_close(dx, reference.rms_norm_backward(x, x, rstd, x[0]).dx, atol=1e-5)
        assert_close(rms_norm_fp8(x, block_size=64).scale, reference.rms_norm_fp8(x, block_size=64).scale, ulps=2)
        with pytest.raises(ValueError, match="out is read-only"):
            rms_norm(x, out=x)
        with pytest.raises(TypeError, match="x is being traced by JAX"):
            jax.jit(rms_norm)(x)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_jax_can_donate_an_input_at_once(platform):
    jax = pytest.importorskip("jax")
    overwrite = jax.jit(lambda x: x * 0 + 7, donate_argnums=0)
    with jax.default_device(jax.devices(platform)[0]):
        for turn in range(30):
            x = jax.numpy.asarray(X) + 0
            if platform == "gpu" and turn % 10 == 9:  # the kernel is then still waiting when x is donated
                with torch.cuda.stream(torch.cuda.ExternalStream(compiler.cupy().cuda.get_current_stream().ptr)):
                    torch.cuda._sleep(DELAY)
            y = rms_norm(x)
            if turn % 2 == 0:
                y.block_until_ready()
            assert (overwrite(x) == 7).all()
            assert_close(y, reference.rms_norm(X), ulps=2)


@pytest.mark.gpu
def test_kinds_mix_with_their_streams_ordered():
    cupy = compiler.cupy()
    x, weight, out = cupy.asarray(X), torch.zeros(64, device="cuda"), torch.zeros(5, 64, device="cuda")
    rms_norm(x, weight, out=out)  # compiling would hide a race
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True) as own:
        torch.cuda._sleep(DELAY)
        weight.fill_(2)
        rms_norm(x, weight, out=out)
        assert not own.done, "the call waited for the device"
        weight.fill_(3)
        assert_close(out.clone(), 2 * reference.rms_norm(X), ulps=2)


@pytest.mark.gpu
def test_a_producers_memory_lives_until_the_kernel_has_run():
    cupy = compiler.cupy()
    rms_norm(Foreign(torch.tensor(X, device="cuda")))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        tensor = torch.tensor(X, device="cuda")
        address, alive = tensor.data_ptr(), weakref.ref(tensor.untyped_storage())
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(DELAY)
        y = rms_norm(Foreign(tensor))
        del tensor
        gc.collect(0)
        assert torch.full(X.shape, torch.nan, device="cuda").data_ptr() != address
        assert_close(y, reference.rms_norm(X), ulps=2)
    for _ in range(500):
        time.sleep(0.01 * (alive() is not None))
    assert alive() is None


@pytest.mark.gpu
def test_a_call_from_another_context_runs_and_leaves_it_current():
    """This is how a call finds a thread whose current device is not its array's."""
    x = compiler.cupy().asarray(X)
    out = rms_norm(x * 0)
    rms_norm(out, out=out)
    other, found = ctypes.c_void_p(), ctypes.c_void_p()
    driver.call("cuCtxCreate_v2", ctypes.byref(other), 0, 0)
    try:
        rms_norm(x, out=out)
        driver.call("cuCtxGetCurrent", ctypes.byref(found))
    finally:
        driver.call("cuCtxDestroy_v2", other)
    assert found.value == other.value
    assert_close(out, reference.rms_norm(X), ulps=2)
