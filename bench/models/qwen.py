"""A model shaped like Qwen3-0.6B, and norms' weights that are not all ones."""

import importlib
import importlib.util
from typing import Any

import torch

BATCH, TOKENS, VOCABULARY = 8, 2048, 32000


def with_uneven_norms(model: Any) -> Any:
    """Fresh weights are all 1, so a norm that dropped its weight would not show."""
    for weight in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        torch.nn.init.uniform_(weight, 0.5, 1.5)
    return model


def stock_model(vocabulary: int = VOCABULARY) -> Any:
    transformers = importlib.import_module("transformers")
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    config = transformers.Qwen3Config(vocab_size=vocabulary, tie_word_embeddings=True, **sizes, **heads)
    with torch.device("cuda"):
        return with_uneven_norms(transformers.Qwen3ForCausalLM(config)).bfloat16()
