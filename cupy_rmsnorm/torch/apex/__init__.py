"""apex.normalization on our kernels. The same names are in `.fused_layer_norm` and in `.normalization`, as in apex."""

from .fused_layer_norm import *  # noqa: F403
from .fused_layer_norm import __all__, _Function  # noqa: F401  (pickles name the second)
