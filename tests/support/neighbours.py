"""The cases of the norm with a rotation, a modulation, a gated residual or SiLU."""

import dataclasses

from cupy_rmsnorm import rotary_rms_norm

from .oracle import Case, modulation, same_bits, tables

ACROSS, SILU, CENTERED = (-2, -1), {"post_activation": "silu"}, {"centered": True}


def rotary(shape, table_shape, axis=(-1,), dtype="same", layouts=(), **options):
    rest = {"neighbours": tables(*table_shape), "neighbours_dtype": dtype, "layouts": dict(layouts)}
    return Case(shape, "rotary", axis=axis, options=options, **rest)


# Each names where a thread finds its partners in forward.
ROTATIONS = {
    "in the thread": rotary((2, 350, 3, 128), (350, 1, 128), layouts={"x": "padded"}),
    "in the warp, across heads": rotary((300, 12, 128), (300, 1, 32), ACROSS, "float32", rotary_dim=64),
    "in the vector": rotary(
        (9, 3, 80), (9, 1, 40), ACROSS, "float32", {"sin": "stepped"}, interleaved=True, rotary_dim=80
    ),
    "in memory": dataclasses.replace(rotary((700, 3, 72), (700, 1, 72)), bias="same", parameter_shape=(3, 72)),
    "in memory, in odd heads": rotary((5, 3, 7), (5, 3, 6), ACROSS, interleaved=True),
}


OTHERS = {
    "AdaLN": Case((2, 330, 520), "modulated", weight=None, neighbours=modulation(2, 1, 520), options=CENTERED),
    "few tokens": Case((2, 5, 72), "modulated", weight=None, neighbours=modulation(2, 1, 72)),
    "gated": Case((2, 330, 136), "add_modulated", bias="same", neighbours=modulation(2, 1, 136, gated=True)),
    "for each token, and for each sample": Case(
        (2, 330, 72),
        "add_modulated",
        other="float32",
        neighbours=modulation(2, 330, 72) | {"x_scale": (2, 1, 72)},
        neighbours_dtype="float32",
        options=CENTERED,
    ),
    "for each token, and for each of many short samples": Case(
        (330, 2, 72), "modulated", neighbours={"scale": (330, 2, 72), "shift": (1, 2, 72)}, parameter_shape=(330, 1, 72)
    ),
    "SiLU, channels first": Case((2, 96, 3, 70), axis=(1,), options=SILU),
    "SiLU, few rows": Case((5, 331), "layer", bias="same", options=SILU | {"rounding": "before_weight"}),
    "a LayerNorm after an add": Case((700, 136), "add_layer", bias="same"),
    "a weight and a bias on different axes": Case(
        (4, 30, 6, 40), neighbours={"bias": (4, 1, 1, 40)}, parameter_shape=(6, 40)
    ),
}


ROTATIONS_FIRST = {
    f"rotated first, {name}": dataclasses.replace(case, options=case.options | {"rotate_first": True})
    for name, case in ROTATIONS.items()
}


CASES = ROTATIONS | ROTATIONS_FIRST | OTHERS


def check_packed_q_and_k(backend, shape, axis):
    """The wide rows take several blocks, and a partner may lie in another's share."""
    tokens, heads, dim = shape
    arrays = rotary((tokens, 3, heads, dim), (tokens, 1, dim)).arrays()
    packed, cos, sin = (backend.put(arrays[name]) for name in ("x", "cos", "sin"))
    wanted = arrays["x"].copy()
    for part in range(2):
        wanted[:, part] = backend.get(rotary_rms_norm(packed[:, part], cos, sin, axis=axis))
        rotary_rms_norm(packed[:, part], cos, sin, axis=axis, out=packed[:, part])
    assert same_bits(backend.get(packed), wanted)
