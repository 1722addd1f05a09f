"""The norm for a Megatron layer spec."""

from typing import Any

import torch

from .._spec.options import one_of
from . import te

__all__ = ["Norm"]


class Norm:
    """Builds `te.RMSNorm` or `te.LayerNorm`, as a TransformerConfig says.

    It follows the config's `normalization`, `sequence_parallel`, `layernorm_zero_centered_gamma`,
    `memory_efficient_layer_norm` and `params_dtype`, and where the config has parameters made.
    """

    def __new__(cls, config: Any, hidden_size: int, eps: float = 1e-5) -> Any:
        kind = getattr(te, one_of("config.normalization", config.normalization, ("LayerNorm", "RMSNorm")))
        is_meta = getattr(config, "init_model_with_meta_device", False)
        norm: torch.nn.Module = kind(
            hidden_size, eps, config.sequence_parallel, config.params_dtype, config.layernorm_zero_centered_gamma,
            device="cpu" if config.use_cpu_initialization else "meta" if is_meta else "cuda",
        )  # fmt: skip
        norm.memory_efficient = config.memory_efficient_layer_norm
        return norm
