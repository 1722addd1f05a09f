"""A call of each array function that has a gradient."""

X, ROW, SAMPLE, TABLE = (2, 4, 8), (8,), (2, 1, 8), (4, 4)


# Each has options that backward would otherwise need to be told again.
CALLS = {
    "rms_norm": ({"x": X, "weight": (4,), "bias": (4,)}, {"axis": 1, "weight_offset": 1.0, "post_activation": "silu"}),
    "layer_norm": ({"x": X, "weight": ROW}, {"eps": 0.5, "weight_offset": -2.0}),
    "add_rms_norm": ({"x": X, "residual": X, "weight": ROW}, {"weight_offset": 1.0}),
    "add_layer_norm": ({"x": X, "residual": X, "bias": (4, 8)}, {"axis": (1, 2)}),
    "gated_rms_norm": ({"x": X, "gate": X, "weight": ROW}, {"activation": "sigmoid", "gate_first": True}),
    "rotary_rms_norm": ({"x": X, "cos": TABLE, "sin": TABLE, "weight": ROW}, {"interleaved": True, "rotary_dim": 8}),
    "modulated_norm": ({"x": X, "scale": SAMPLE, "shift": SAMPLE}, {"centered": True}),
    "add_modulated_norm": ({"x": X, "residual": X, "scale": SAMPLE, "x_scale": SAMPLE}, {}),
    "group_norm": ({"x": X, "weight": ROW, "bias": ROW}, {"groups": 2, "channel_axis": -1, "post_activation": "silu"}),
}
