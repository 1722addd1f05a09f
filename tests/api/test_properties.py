"""Random problems against float64. CUPY_RMSNORM_TEST_EXAMPLES sets how many each of the seeds draws."""

import math

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from cupy_rmsnorm._spec.dtypes import FLOATS

from ..support.backends import LAYOUTS, LIMITS, Backend
from ..support.oracle import OPERATIONS, Case, check, tables
from ..support.problems import EXAMPLES

NEIGHBOURS = ("rotary", "rotary", "modulated", "add_modulated", "add_layer", "plain", "layer")
DTYPES = st.sampled_from(["same", *FLOATS])


@st.composite
def cases(draw, operations):
    shape = draw(st.lists(st.integers(1, 5), max_size=3))
    wide = draw(st.one_of(st.integers(1, 300), st.integers(1, 80).map(lambda n: 8 * n), st.integers(300, 40_000)))
    shape.insert(draw(st.sampled_from([len(shape), len(shape), 0])), max(1, min(wide, 60_000 // math.prod(shape))))
    axis = draw(st.one_of(st.just([len(shape) - 1]), st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True)))
    operation, dtype = draw(st.sampled_from(operations)), draw(st.sampled_from(FLOATS))
    if operation == "rotary":
        axis, shape[-1] = sorted({*axis, len(shape) - 1}), draw(st.sampled_from([max(shape[-1], 2), 8, 72, 128]))
        shape = [min(n, 40) for n in shape[:-1]] + shape[-1:]

    def broadcast(whole):
        return tuple(n if i in whole or draw(st.booleans()) else 1 for i, n in enumerate(shape))

    choices = {
        "eps": st.sampled_from([1e-12, 1e-5, 0.5]),
        "weight_offset": st.just(1.0),
        "rounding": st.just("before_weight"),
        "out_dtype": st.sampled_from(FLOATS),
    }
    choices |= {"residual_dtype": st.sampled_from(FLOATS)} if operation.startswith("add") else {}
    choices |= {"activation": st.just("sigmoid")} if operation.startswith("gate") else {}
    options, other = draw(st.fixed_dictionaries({}, optional=choices)), draw(DTYPES)
    neighbours = {}
    if operation == "rotary":
        pairs = draw(st.sampled_from([shape[-1] // 2, max(shape[-1] // 4, 1)]) | st.integers(1, shape[-1] // 2))
        options |= {"rotary_dim": 2 * pairs, "interleaved": draw(st.booleans()), "rotate_first": draw(st.booleans())}
        neighbours = tables(*broadcast(())[:-1], pairs * draw(st.integers(1, 2)))
    elif operation.endswith("modulated"):
        options["centered"], like = draw(st.booleans()), broadcast(axis)
        for name in ("scale", "shift", "x_scale")[: 2 + operation.startswith("add")]:
            neighbours |= draw(st.sampled_from([{name: like}, {name: broadcast(axis)}, {}]))
    elif operations is NEIGHBOURS and operation != "add_layer":
        options["post_activation"] = "silu"
    neighbours_dtype = draw(DTYPES)
    is_narrow = "float16" in (dtype, other, neighbours_dtype, *options.values())
    names = ("all", "x", "weight", "dy", "out", *neighbours)
    return Case(
        tuple(shape),
        operation,
        dtype,
        tuple(axis),
        weight=draw(st.none() | DTYPES),
        bias=draw(st.none() | DTYPES),
        other=other,
        parameter_shape=draw(st.none() | st.just(broadcast(axis))),
        options=options,
        layouts=draw(st.dictionaries(st.sampled_from(names), st.sampled_from(list(LAYOUTS)), max_size=3)),
        magnitude=draw(st.sampled_from([1.0, 0.05, 1e3] + ([] if is_narrow else [1e-25, 1e25]))),
        seed=draw(st.integers(0, 1000)),
        neighbours=neighbours,
        neighbours_dtype=neighbours_dtype,
    )


@pytest.mark.parametrize("place", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("number", range(24))
@pytest.mark.sampled(6)
def test_random_problems(place, number):
    @seed(number)
    @settings(
        max_examples=EXAMPLES + 1,  # the first is always the simplest
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # each step of shrinking would compile kernels
    )
    @given(cases(OPERATIONS if number < 16 else NEIGHBOURS), st.sampled_from(["", *LIMITS]), st.integers(0, 1))
    def run(case, limits, order):
        with Backend(f"{place}-{limits}", seed=order) as backend:
            check(backend, case)

    run()
