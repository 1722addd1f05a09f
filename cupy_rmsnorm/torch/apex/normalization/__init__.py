"""For code that puts `cupy_rmsnorm.torch.` before `apex.normalization`."""

import importlib

from ..fused_layer_norm import *  # noqa: F403

# As in apex, this name is the module here, and the function inside it.
fused_layer_norm = importlib.import_module(".fused_layer_norm", __name__)  # type: ignore[assignment]
