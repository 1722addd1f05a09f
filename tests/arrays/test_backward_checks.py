"""A backward that does not match its forward is refused, and one that says the same in other words is not."""

import gc
import weakref

import numpy as np
import pytest

import cupy_rmsnorm as ours
from cupy_rmsnorm._arrays import forwards

from ..support.calls import CALLS

RANDOM = np.random.default_rng(0)


@pytest.fixture
def arrays(native):
    shapes = dict.fromkeys(("x", "other", "dy"), (8, 8)) | dict.fromkeys(("weight", "bias", "cos", "sin"), (8,))
    return type("Arrays", (), {name: native.put(RANDOM.normal(size=shape)) for name, shape in shapes.items()})


@pytest.mark.parametrize(
    ("function", "inputs", "options"),
    [
        ("rms_norm", "x", {"weight_offset": 1.0}),
        ("rms_norm", "x", {"post_activation": "silu"}),
        ("rms_norm", "x", {"axis": 0}),
        ("rms_norm", "x", {"rounding": "before_weight"}),
        ("gated_rms_norm", "x other", {"gate_first": True}),
        ("gated_rms_norm", "x other", {"activation": "sigmoid"}),
        ("rotary_rms_norm", "x cos sin", {"interleaved": True}),
        ("rotary_rms_norm", "x cos sin", {"rotate_first": True}),
        ("rotary_rms_norm", "x cos sin", {"stepwise": True}),
    ],
    ids=str,
)
def test_an_option_that_only_one_direction_gets(arrays, function, inputs, options):
    forward, backward = (getattr(ours, f"{function}_{direction}") for direction in ("forward", "backward"))
    given, (name,) = [getattr(arrays, each) for each in inputs.split()], options
    for forwards_options, backwards_options in ((options, {}), ({}, options)):
        _, rstd = forward(*given, arrays.weight, **forwards_options)
        with pytest.raises(ValueError, match=f"^{name} is .* here, but was .* in the forward"):
            backward(arrays.dy, *given, rstd, arrays.weight, **backwards_options)


def test_another_functions_backward(arrays):
    x, dy = arrays.x, arrays.dy
    _, mean, rstd = ours.layer_norm_forward(x)
    for statistic in (rstd, mean):
        with pytest.raises(ValueError, match="centered is False here, but was True"):
            ours.rms_norm_backward(dy, x, statistic)
    with pytest.raises(ValueError, match="was given a cos"):
        ours.rms_norm_backward(dy, x, ours.rotary_rms_norm_forward(x, arrays.cos, arrays.sin)[1])
    with pytest.raises(ValueError, match="channel_axis is 1 here, but was -1"):
        cube = x.reshape(4, 4, 4)
        ours.group_norm_backward(cube, cube, 2, *ours.group_norm_forward(cube, 2, channel_axis=-1)[1:])


def test_arrays_in_each_others_places(arrays):
    x, other, dy, weight, bias = arrays.x, arrays.other, arrays.dy, arrays.weight, arrays.bias
    y, total, mean, rstd = ours.add_layer_norm_forward(x, other, weight, bias)
    for wrong, message in (
        ((x, mean, rstd, weight, bias), "total is the forward's x; it must be its total"),
        ((other, mean, rstd, weight, bias), "total is the forward's residual"),
        ((y, mean, rstd, weight, bias), "total is the forward's y"),
        ((total, rstd, mean, weight, bias), "rstd is the forward's mean; it must be its rstd"),
        ((total, mean, rstd, bias, weight), "weight is the forward's bias"),
        ((total, mean, rstd), "was given a weight, and backward needs it too"),
        ((total, ours.layer_norm_forward(x)[1], rstd, weight), "two different calls"),
    ):
        with pytest.raises(ValueError, match=message):
            ours.add_layer_norm_backward(dy, None, *wrong)
    with pytest.raises(ValueError, match="weight is given, but the forward"):
        ours.rms_norm_backward(dy, x, ours.rms_norm_forward(x)[1], weight)
    with pytest.raises(ValueError, match="cos is the forward's sin"):
        rstd = ours.rotary_rms_norm_forward(x, arrays.cos, arrays.sin)[1]
        ours.rotary_rms_norm_backward(dy, x, arrays.sin, arrays.cos, rstd)
    with pytest.raises(ValueError, match="was given a bias"):
        rstd = ours.rms_norm_forward(x, weight, bias, post_activation="silu")[1]
        ours.rms_norm_backward(dy, x, rstd, weight, post_activation="silu")


def test_an_input_that_the_forward_overwrote(arrays):
    x, other, dy, weight = arrays.x, arrays.other, arrays.dy, arrays.weight
    _, rstd = ours.rms_norm_forward(x, out=x)
    with pytest.raises(ValueError, match="x is the forward's y; it must be its x as it was before the call"):
        ours.rms_norm_backward(dy, x, rstd)
    _, total, _, rstd = ours.add_modulated_norm_forward(x, other, x_scale=weight, out=x)
    with pytest.raises(ValueError, match="x is the forward's y"):
        ours.add_modulated_norm_backward(dy, None, total, None, rstd, x=x, x_scale=weight)


def test_nothing_is_written_before_the_refusal(native, arrays):
    dx = native.put(np.zeros((8, 8)))
    with pytest.raises(ValueError, match="weight_offset"):
        rstd = ours.rms_norm_forward(arrays.x, arrays.weight, weight_offset=1)[1]
        ours.rms_norm_backward(arrays.dy, arrays.x, rstd, arrays.weight, out=dx)
    assert not native.get(dx).any()


def test_what_gives_the_same_gradients_is_taken(native, arrays):
    x, other, dy, weight = arrays.x, arrays.other, arrays.dy, arrays.weight
    _, total, rstd = ours.add_rms_norm_forward(x, other, weight, arrays.bias, out=x, residual_out=other)
    wanted = native.get(ours.add_rms_norm_backward(dy, None, total, rstd, weight, arrays.bias).dx)
    for found in (
        ours.add_rms_norm_backward(dy, None, other, rstd, weight),  # the bias has no part in dx
        ours.add_rms_norm_backward(dy, None, total.copy(), rstd, weight.copy(), axis=1),
        ours.rms_norm_backward(dy, total, rstd, weight),
    ):
        np.testing.assert_allclose(native.get(found.dx), wanted, rtol=1e-12)
    _, rstd = ours.rotary_rms_norm_forward(x, arrays.cos, arrays.sin)
    first, second = (
        ours.rotary_rms_norm_backward(dy, x, arrays.cos, arrays.sin, rstd, rotary_dim=n) for n in (None, 8)
    )
    assert (native.get(first.dx) == native.get(second.dx)).all()


def test_lists():
    x, weight = [[1.0, 2.0], [3.0, 5.0]], [2.0, 3.0]
    _, rstd = ours.rms_norm_forward(x, weight)
    assert ours.rms_norm_backward(x, x, rstd, weight).dweight.shape == (2,)
    with pytest.raises(ValueError, match="was given a weight"):
        ours.rms_norm_backward(x, x, rstd)


@pytest.mark.parametrize("name", CALLS)
def test_backward_takes_the_very_options_of_its_forward(name):
    shapes, options = CALLS[name]
    given = {each: RANDOM.normal(size=shape) for each, shape in shapes.items()}
    options = {"eps": 0.25, "out_dtype": "float32", **options}
    options |= {"residual_dtype": "float64"} if "residual" in given else {}
    y, *rest, rstd = getattr(ours, f"{name}_forward")(**given, **options)
    kept = given | dict(zip(("total", "mean") if "residual" in given else ("mean",), rest, strict=False))
    if kept.pop("residual", None) is not None:
        kept = {each: array for each, array in kept.items() if each != "x" or "x_scale" in kept} | {"dtotal": None}
    found = getattr(ours, f"{name}_backward")(y, rstd=rstd, **kept, **options)
    wanted = ours.vjp(getattr(ours, name), **given, **options)[1](y)
    np.testing.assert_allclose(found.dx, wanted.dx, rtol=1e-6)
    with pytest.raises(ValueError, match="eps is -1"):
        getattr(ours, f"{name}_backward")(y, rstd=rstd, **kept, **options | {"eps": -1})


def test_a_forward_keeps_no_array_alive_and_is_forgotten_with_its_statistics():
    gc.collect()
    x, before = np.ones((2, 8)), len(forwards._forwards)
    y, mean, rstd = ours.layer_norm_forward(x)
    references = [weakref.ref(each) for each in (x, y, mean)]
    del x, y, mean
    assert not any(each() is not None for each in references) and len(forwards._forwards) == before + 1
    del rstd
    assert len(forwards._forwards) == before
