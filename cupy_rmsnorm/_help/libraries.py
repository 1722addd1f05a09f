"""The parameters of the stand-ins for flash-attn, mamba_ssm and fla."""

LIBRARIES = {
    "x": "the input: a floating tensor on any device, of the shape (..., D). Its last axis is normalised.",
    "weight": "has the shape (D,), and any floating dtype.",
    "bias": "has the shape (D,), or is None.",
    "eps": "is added to the mean square, or to the variance.",
    "residual": "is added to the input, and has its shape. It may be None, as in a first layer.",
    "prenorm": "also returns the total, which is the next layer's residual.",
    "residual_in_fp32": "makes the total float32 where there is no residual. With one, the total has its dtype.",
    "is_rms_norm": "leaves the mean in, which makes the norm an RMSNorm.",
    "zero_centered_weight": "scales by 1 + weight. A module's fresh weight is then 0.",
    "hidden_size": "D, for inputs of the shape (..., D).",
    "elementwise_affine": "whether the module has parameters, each of the shape (D,).",
    "device": "where the parameters are made.",
    "dtype": "the parameters' dtype.",
    "z": "the gate, with the input's shape, or None.",
    "group_size": "normalises each run of this many columns by itself. None takes the whole row.",
    "norm_before_gate": "multiplies the norm by silu(z). With False the input is multiplied, before the norm.",
}

FLASH_ATTN = LIBRARIES | {
    "x0": LIBRARIES["x"],
    "x1": "a second input, with the first's shape, or None. It has a dropout of its own, and is added too.",
    "weight0": LIBRARIES["weight"],
    "bias0": LIBRARIES["bias"],
    "weight1": "the weight of a second norm of the same total, or None.",
    "bias1": "the bias of that second norm, or None.",
    "epsilon": LIBRARIES["eps"],
    "dropout_p": "the probability with which each value of the input is dropped.",
    "p": "the probability with which each value of the input is dropped, in training.",
    "rowscale": "multiplies each row of the input. It has the input's shape without its last axis, or is None.",
    "layerscale": "multiplies each column of the input. It has the shape (D,), or is None.",
    "return_dropout_mask": "also returns, last, which values dropout has kept.",
    "out_dtype": "the dtype of y. By default it is the input's.",
    "out": "where to write y, with the input's shape.",
    "residual_out": "where to write the total, with the input's shape.",
}

FLA = LIBRARIES | {
    "bias": "whether the parameters include a bias.",
    "activation": 'the function act: "swish" or "silu", which are the same, or "sigmoid".',
    "output_dtype": "the dtype of y. By default it is the input's.",
}
