"""The reference, against results that share no code with it, and its gradients against finite differences."""

import dataclasses

import numpy as np
import pytest

from cupy_rmsnorm import reference

from ..support.exact import exact_results
from ..support.oracle import OPERATIONS, Case, modulation, run, tables

SHAPE = (5, 3, 24)
every_case = pytest.mark.parametrize(
    "case",
    [
        *(Case(SHAPE, operation) for operation in (*OPERATIONS, "add_layer")),
        Case(SHAPE, "layer", options={"post_activation": "silu"}),
        Case(SHAPE, "rotary", neighbours=tables(5, 1, 20)),
        Case(SHAPE, "rotary", neighbours=tables(3, 10), options={"rotary_dim": 20, "interleaved": True}),
        Case(SHAPE, "rotary", neighbours=tables(12), options={"rotary_dim": 24}),
        Case(SHAPE, "rotary", neighbours=tables(5, 1, 20), options={"rotate_first": True}),
        Case(SHAPE, "modulated", neighbours=modulation(5, 1, 24)),
        Case(SHAPE, "add_modulated", neighbours=modulation(5, 1, 24, gated=True), options={"centered": True}),
    ],
    ids=lambda case: f"{case.operation} {case.options}",
)


@every_case
@pytest.mark.parametrize("options", [{}, {"rounding": "before_weight", "weight_offset": 1.0, "eps": 0.25}], ids=str)
def test_it_gives_the_exact_results(case, options):
    arrays, options = (
        dataclasses.replace(case, bias="float32", parameter_shape=(3, 24)).arrays(),
        case.options | options,
    )
    found, exact = run(reference, case.operation, arrays, **options), exact_results(case.operation, arrays, **options)
    assert found.keys() == exact.keys() - {"norm", "rotated"}
    for name, values in found.items():
        np.testing.assert_allclose(values.astype(float), exact[name], rtol=1e-11, atol=1e-12, err_msg=name)


@every_case
def test_its_gradients_are_the_slopes_of_its_forward(case):
    arrays = dataclasses.replace(case, dtype="float64", axis=(0, 2), bias="same").arrays()
    options, random = case.options | {"axis": (0, 2), "eps": 0.1, "weight_offset": 1.0}, np.random.default_rng(1)

    def loss(changed):
        found = run(reference, case.operation, arrays | changed, **options)
        return sum(np.sum(found[name] * arrays[f"d{name}"]) for name in ("y", "total") if name in found)

    gradients = run(reference, case.operation, arrays, **options)
    for name in arrays.keys() - {"dy", "dtotal", "cos", "sin"}:
        step = 1e-6 * random.normal(size=arrays[name].shape)
        slope = (loss({name: arrays[name] + step}) - loss({name: arrays[name] - step})) / 2
        assert np.sum(gradients[f"d{name}"] * step) == pytest.approx(slope, rel=1e-6), name
