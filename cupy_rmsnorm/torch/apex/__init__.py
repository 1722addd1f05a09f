"""apex.normalization on our kernels. The same names are in `.fused_layer_norm` and in `.normalization`, as in apex."""

from .._stored import old_names_of
from .fused_layer_norm import *  # noqa: F403
from .fused_layer_norm import __all__  # noqa: F401

__getattr__ = old_names_of(__name__)
