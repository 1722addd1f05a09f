"""apex's own path to these names."""

from ..fused_layer_norm import *  # noqa: F403
