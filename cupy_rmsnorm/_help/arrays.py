"""The parameters of the array functions."""

# These mean the same on arrays and on tensors.
SHARED = {
    "weight_offset": "is added to the weight in float32, as in Gemma's 1 + weight. It is ignored without a weight.",
    "rounding": '"once" rounds only the result. "before_weight" also rounds the normalised input, as Llama does.',
    "out_dtype": "the dtype of y, a floating one. By default it is the input's.",
    "post_activation": '"silu" or "relu" applies that function to the norm, before it is rounded.',
    "centered": "subtracts the mean first, which makes the norm a LayerNorm.",
    "stepwise": "rounds the norm and each later step, as eager code does. By default only the result is rounded.",
    "residual": "is added to the input, and has its shape. With None, as in a first layer, the total is a copy of the "
    "input.",
    "residual_dtype": "the dtype to which the total is rounded before it is normalised. By default the residual's, "
    "or without one the input's.",
    "residual_out": "where to write the total, with the input's shape. It may be the residual itself.",
    "gate": "has the input's shape.",
    "activation": 'the function act, which is "silu" or "sigmoid". "swish" is another name for "silu".',
    "gate_first": "multiplies by act(gate) before the norm, and not after it.",
    "cos": "the cosines. Their last axis has rotary_dim entries, or half as many for one entry a pair. Their other "
    "axes broadcast against the input.",
    "sin": "the sines, shaped as the cosines are.",
    "interleaved": "pairs neighbouring columns. By default column i is paired with column i + rotary_dim / 2.",
    "rotary_dim": "how many columns rotate, while the rest pass. By default it is the tables' width.",
    "rotate_first": "rotates the input, and then normalises it.",
    "scale": "broadcasts against the input, or is None. For an input of (B, S, D), a scale of (B, 1, D) is one for "
    "each sample, and one of (B, S, D) is one for each token.",
    "shift": "broadcasts as the scale does, or is None.",
    "x_scale": "multiplies the input before the add. It broadcasts as the scale does, or is None.",
    "fp8": 'the format, "e4m3" or "e5m2". Finite values saturate.',
    "block_size": "32, 64 or 128 gives each block of that many columns its own scale. The scales then have the shape "
    "(..., width / block_size).",
    "power_of_two": "rounds each computed scale up to a power of two.",
    "scale_format": '"float32", or for MXFP8 with block_size=32 either "e8m0", or "e8m0_tiled" for the flat layout '
    "that a block-scaled GEMM reads.",
    "scale_out": "where to write the computed scales, with the shape and the layout in which they are returned.",
    "normalized_out": "also receives y before it is quantised. It has the input's shape.",
}

ARRAYS = SHARED | {
    "x": "the input: a CuPy, NumPy, JAX or other DLPack array of any shape and strides, in float16, bfloat16, "
    "float32 or float64. Results are the same kind of array.",
    "weight": "has the shape of the reduced axes, such as (D,) for an x of (B, S, D), or a higher rank that "
    "broadcasts against x. It may have any floating dtype, or be None.",
    "bias": "is shaped as the weight is, or is None.",
    "axis": "the axes that are reduced, as in NumPy: an int, a tuple, or None for all.",
    "eps": "is added to the mean square, or to the variance. It may be 0.",
    "out": "where to write y, with x's shape. It may be x itself.",
}

# A backward function's other parameters are its forward's.
BACKWARD = {
    "dy": "the gradient of y, with y's shape.",
    "dtotal": "the gradient of the total, with its shape. Either it or dy may be None, for a result that went unused.",
    "total": "the total that the forward returned, with x's shape.",
    "rstd": "as the forward returned it. It has x's shape without the reduced axes.",
    "mean": "as the forward returned it, with rstd's shape. It is None if the norm is not centred.",
    "dx_dtype": "the dtype of dx. By default it is that of x if that is given, else dy's, else the total's.",
    "out": "where to write the gradients: an earlier result, a tuple like one with None for any to allocate, or one "
    "array for dx. None of them may overlap an input.",
}

L2 = {
    "eps": "is added to the sum of squares, or with clamp is the least divisor. It may be 0.",
    "clamp": "bounds the divisor by eps, as torch's F.normalize does, and adds nothing to the sum.",
}

# What differs in a GroupNorm, and in a norm that gives FP8.
GROUPS = {
    "x": "the input, with samples on its first axis, channels on channel_axis, and any further axes. y keeps its "
    "layout, and is the same kind of array.",
    "groups": "how many groups the channels are divided into.",
    "channel_axis": "1 for (N, C, H, W), or -1 for (N, H, W, C).",
    "weight": "has one value for each channel, or is None.",
    "rstd": "as the forward returned it, with the shape (samples, groups).",
}
FP8 = {
    "residual": "is added to the input first, if it is given. It has the input's shape.",
    "scale": "one float32 element. Without it a scale is computed for each row, with the shape (..., 1).",
    "out_dtype": "the dtype to which y is rounded before it is quantised. By default it is the input's.",
    "out": "where to write the FP8 values, with the input's shape.",
}

# What differs where linear layers follow the norm.
PROJECTION = {
    "weight": "the norm's, of the shape (D,) for an input of (..., D). It may have any floating dtype, or be None.",
    "bias": "the norm's. It is shaped as the weight is, or is None.",
    "matrices": "one matrix, or a list or tuple of them. Each has the shape (outputs, D) and the input's dtype.",
    "matrix_biases": "for each matrix None or a bias of the shape (outputs,), in a list if the matrices are in one.",
    "glu": 'the function act, for two matrices of one shape: "silu", "sigmoid", "relu", "srelu" (its square), "gelu", '
    '"gelu_tanh" (its tanh form) or "qgelu" (a · sigmoid(1.702 a)).',
}
