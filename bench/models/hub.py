"""Models with the shapes of well-known ones, random weights, and every other setting at its default."""

import importlib
from typing import Any

import torch

from .qwen import with_uneven_norms


def _sizes(layers: int, hidden: int, inner: int, heads: int, key_heads: int, head: int, words: int) -> dict[str, int]:
    names = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
    )
    return dict(zip(names.split(), (layers, hidden, inner, heads, key_heads, head, words), strict=True))


_TIED = {"tie_word_embeddings": True}
_WINDOW = {"sliding_window": 512}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
# The model's class, its config's class, and the config's settings.
_MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "Qwen3-0.6B": ("Qwen3ForCausalLM", "Qwen3Config", _sizes(28, 1024, 3072, 16, 8, 128, 151936) | _TIED),
    "Qwen3-8B": ("Qwen3ForCausalLM", "Qwen3Config", _sizes(36, 4096, 12288, 32, 8, 128, 151936)),
    "GPT-2": ("GPT2LMHeadModel", "GPT2Config", {}),
    "Llama-3.2-1B": ("LlamaForCausalLM", "LlamaConfig", _sizes(16, 2048, 8192, 32, 8, 64, 128256) | _TIED),
    "Gemma3-1B": ("Gemma3ForCausalLM", "Gemma3TextConfig", _sizes(26, 1152, 6912, 4, 1, 256, 262144) | _WINDOW),
    "Qwen3-MoE": ("Qwen3MoeForCausalLM", "Qwen3MoeConfig", _sizes(8, 1024, 3072, 16, 4, 128, 151936) | _EXPERTS),
    "Qwen3.5": ("Qwen3_5ForCausalLM", "Qwen3_5TextConfig", _sizes(8, 1024, 3584, 8, 2, 256, 32000)),
    "BERT": ("BertForMaskedLM", "BertConfig", {}),
    "ModernBERT": ("ModernBertForMaskedLM", "ModernBertConfig", {}),
    "DINOv2-B": ("Dinov2Model", "Dinov2Config", {}),
}  # fmt: skip


def built(name: str) -> Any:
    """In bfloat16, on the GPU."""
    transformers, (model, config, settings) = importlib.import_module("transformers"), _MODELS[name]
    torch.cuda.empty_cache()
    with torch.device("cuda"):
        made = with_uneven_norms(getattr(transformers, model)(getattr(transformers, config)(**settings)))
    if "Gemma" in name:
        # Its norms add 1 to their weights. Near 2, attention is so sharp that stock's own rounding decides the logits.
        for weight in (parameter for parameter in made.parameters() if parameter.ndim == 1):
            weight.data -= 1
    return made.bfloat16().eval()


def token_ids(batch: int, length: int) -> torch.Tensor:
    return torch.randint(1000, 20000, (batch, length), device="cuda")


def generate(model: Any, prompt: torch.Tensor, count: int, **settings: Any) -> torch.Tensor:
    """Exactly `count` new tokens."""
    return model.generate(prompt, max_new_tokens=count, min_new_tokens=count, **settings)  # type: ignore[no-any-return]
