"""Small random models of other libraries, each with a function that runs it and returns one tensor."""

import importlib.util
import sys
from unittest import mock

import pytest
import torch

from bench.models.optional_kernels import without_optional_kernels

_TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16, "experts_implementation": "eager"}
_LINEAR_ATTENTION = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
_LINEAR_ATTENTION |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "shared_expert_intermediate_size": 16}
_MORE = {"Qwen3Next": _EXPERTS | _LINEAR_ATTENTION | {"layer_types": ["full_attention"] * 2}}


@without_optional_kernels()
def small_model(family, **config):
    transformers = pytest.importorskip("transformers")
    if family == "T5":
        config = transformers.T5Config(
            vocab_size=96, d_model=64, d_kv=16, d_ff=96, num_layers=2, num_heads=4, dropout_rate=0
        )
        config.decoder_start_token_id = 0
        return transformers.T5ForConditionalGeneration(config)
    kind = getattr(transformers, f"{family}TextConfig" if family in ("Gemma3", "Llama4") else f"{family}Config")
    return getattr(transformers, f"{family}ForCausalLM")(
        kind(**_TOKENS | _SIZES | _HEADS | _MORE.get(family, {}) | config)
    )


def timm():
    """Its models need none of torchvision, which does not import beside every build of torch."""
    if "timm" not in sys.modules and not importlib.util.find_spec("torchvision"):
        parts = ("", ".transforms", ".transforms.functional", ".ops", ".ops.misc", ".datasets", ".models")
        absent = [f"torchvision{part}" for part in (*parts, ".models.feature_extraction", ".transforms.v2")]
        sys.modules.update(dict.fromkeys(absent, mock.MagicMock(FrozenBatchNorm2d=type("Frozen", (), {}))))
        try:
            pytest.importorskip("timm")
        finally:
            for name in absent:
                del sys.modules[name]
    return pytest.importorskip("timm")


def _draws(model):
    like, random = next(model.parameters()), torch.Generator().manual_seed(1)
    return lambda *shape: torch.randn(shape, generator=random).bfloat16().to(like)


def _language(model, length):
    tokens = torch.arange(2 * length, device=model.device).view(2, length) * 7 % 93 + 3
    return model(tokens, use_cache=False).logits


def _flux(model, length):
    draw = _draws(model)
    texts = {"encoder_hidden_states": draw(2, 5, 16), "pooled_projections": draw(2, 16), "txt_ids": draw(5, 3)}
    return model(draw(2, length, 8), **texts, img_ids=draw(length, 3), timestep=draw(2) * 0).sample


def _wan(model, length):
    draw = _draws(model)
    return model(draw(2, 4, length, 2, 2), draw(2), draw(2, 5, 16)).sample


def _qwen_image(model, length):
    draw = _draws(model)
    return model(draw(2, length, 8), draw(2, 5, 16), timestep=draw(2) * 0, img_shapes=[(1, 1, length)] * 2).sample


def built(family):
    """The model, and its function of the model and a length."""
    if family == "ViT":
        sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 64, "depth": 2, "num_heads": 4, "num_classes": 16}
        model = timm().models.VisionTransformer(**sizes, init_values=0.5)
        return model, lambda model, length: model(_draws(model)(length, 3, 8, 8))
    if family not in ("Flux", "Wan", "QwenImage"):
        return small_model(family), _language
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 4}
    if family == "Wan":
        sizes |= {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 96}
        return diffusers.WanTransformer3DModel(**sizes, rope_max_seq_len=32), _wan
    sizes |= {"in_channels": 8, "joint_attention_dim": 16, "axes_dims_rope": (4, 4, 8)}
    if family == "Flux":
        return diffusers.FluxTransformer2DModel(**sizes, num_single_layers=1, pooled_projection_dim=16), _flux
    return diffusers.QwenImageTransformer2DModel(**sizes, out_channels=2), _qwen_image
