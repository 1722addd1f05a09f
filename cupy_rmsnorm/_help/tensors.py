"""The parameters of the torch adapter's functions and modules."""

from .arrays import SHARED

TENSORS = SHARED | {
    "input": "a floating tensor on any device, whose last sizes are normalized_shape.",
    "normalized_shape": "the sizes of the axes that are reduced: an int or a sequence, such as (D,) for (B, S, D).",
    "weight": "has the shape normalized_shape, or a higher rank that broadcasts against the input. It may be None.",
    "bias": "is shaped as the weight is, or is None.",
    "eps": "is added to the mean square, or to the variance. None is float32's epsilon, or float64's for float64.",
    "axis": "where normalized_shape starts, if it is not the input's last sizes: 1 for the channels of (N, C, H, W).",
    "memory_efficient": "saves the output for backward in place of the input. That loses information where the "
    "weight is near zero.",
    "out": "where to write y, with the input's shape, if no gradient is needed. It may be the input itself.",
    "num_groups": "how many groups the channels are divided into.",
}

MODULES = TENSORS | {
    "num_channels": "C, for inputs of the shape (N, C, ...).",
    "elementwise_affine": "whether the module has parameters, each of the shape normalized_shape.",
    "affine": "whether the module has parameters, each with one value for each channel.",
    "bias": "whether those parameters include a bias.",
    "device": "where the parameters are made.",
    "dtype": "the parameters' dtype.",
}

APEX = MODULES | {
    "weight": "has the shape normalized_shape.",
    "bias": "has the shape normalized_shape.",
    "eps": "is added to the mean square, or to the variance.",
    "kwargs": "are ignored, as in apex, except that elementwise_affine=False is refused.",
}
