"""The backward functions write into arrays that they are given."""

import numpy as np
import pytest

import cupy_rmsnorm as rms
from cupy_rmsnorm._arrays.kinds import to_numpy


def arrays(backend, *shapes):
    random = np.random.default_rng(0)
    return [backend.put(random.standard_normal(shape).astype(np.float32)) for shape in shapes]


def same(found, wanted, tolerance=0):
    pairs = [(to_numpy("", a), to_numpy("", b)) for a, b in zip(found, wanted, strict=True) if b is not None]
    return all(np.allclose(a, b, tolerance, tolerance) for a, b in pairs)


def test_given_arrays_get_the_gradients(backend):
    x, dy, dtotal, weight, scale = arrays(backend, *[(2, 300, 132)] * 3, (132,), (2, 1, 132))
    _, total, rstd = rms.add_rms_norm_forward(x, dy, weight)
    _, scaled, _, scaled_rstd = rms.add_modulated_norm_forward(x, dy, scale, weight, x_scale=scale)

    def plain(**out):
        return rms.add_rms_norm_backward(dy, dtotal, total, rstd, weight, **out)

    def modulated(**out):
        return rms.add_modulated_norm_backward(
            dy, None, scaled, None, scaled_rstd, scale, weight, x=x, x_scale=scale, **out
        )

    for backward in (plain, modulated):
        wanted, earlier = backward(), backward()
        for each in (each for each in earlier if each is not None):
            each[...] = np.nan
        assert all(a is b for a, b in zip(backward(out=earlier), earlier, strict=True)) and same(earlier, wanted)
        # Apart from each other, and one element past an aligned address.
        odd = [each if each is None else arrays(backend, each.size + 1)[0][1:].reshape(each.shape) for each in wanted]
        backward(out=tuple(odd))
        assert same(odd, wanted, 1e-4)  # another tile may sum down the rows in another order
        found = backward(out=(strided := arrays(backend, (2, 300, 264))[0][..., ::2]))
        assert found.dx is strided and same(found, wanted, 1e-4)


def test_what_cannot_be_written_is_refused_by_name(native):
    x, dy, weight, wide = arrays(native, (4, 8), (4, 8), (8,), (16,))
    rstd, kept = rms.rms_norm_forward(x, weight)[1], to_numpy("", dy).copy()
    for out, message in (
        (dy, "out.dx overlaps dy; an output must be separate$"),
        ((None, weight, None), "out.dweight overlaps weight"),
        ((None, wide[::2], None), "out.dweight has strides"),
        ((None, wide, None), "out.dweight has shape"),
        ((None, None, wide[:8]), "out.dbias is given, but"),
        ((x, None), "out has 2 entries"),
        (x.astype(np.float16), "out.dx has dtype"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            rms.rms_norm_backward(dy, x, rstd, weight, out=out)
    assert np.array_equal(to_numpy("", dy), kept)
