"""Models that write their norms, rotations and residual streams in other ways than the standard blocks do.

Each has a few layers at its real width. The figure is the glue: device time outside GEMMs, convolutions and attention.
"""

import functools
import importlib
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..harness.section import Bar, Rows, Section, Table
from ..harness.timing import busy_microseconds
from ..harness.variants import COMPILED, FUSED, STOCK, check_results, variant
from ..models import own
from ..models.qwen import with_uneven_norms

NANO, FAST = "nanochat's style, training", "gpt-fast's style, training"
MAMBA, BERT = "Mamba's style, training", "BERT, training under autocast"
# The bars for the glue over compiled stock's. Any other model's is 1.6.
_LIMITS = {NANO: 1.1, FAST: 1.1, MAMBA: 1.3, BERT: 1.1}

# Its time goes into elementwise work that touches no norm, which is a compiler's job. It has no bar.
CONVNEXT = "ConvNeXt V2, training under autocast"


class Workload(NamedTuple):
    model: Any
    call: Callable[[Any], Tensor]
    blocks_of: Callable[[Any], Iterable[Any]] = lambda model: model.blocks
    trains: bool = True
    autocasts: bool = False  # the weights are then float32


def _randn(*shape: int, requires_grad: bool = False) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=requires_grad)


def _nano() -> Workload:
    x = _randn(8, 2048, 1280, requires_grad=True)
    return Workload(own.Nano(1280, 128, layers=4, tokens=2048), lambda model: model(x))


def _fast() -> Workload:
    x = _randn(4, 2048, 2048, requires_grad=True)
    return Workload(own.Fast(2048, 128, 5632, layers=4, tokens=2048), lambda model: model(x))


def _dit() -> Workload:
    x, condition = _randn(64, 256, 1152, requires_grad=True), _randn(64, 1152, requires_grad=True)
    return Workload(own.Diffusion(1152, 72, layers=4), lambda model: model(x, condition))


def _mamba() -> Workload:
    x = _randn(4, 2048, 2560, requires_grad=True)
    return Workload(own.Mamba(2560, layers=4), lambda model: model(x))


def _bert() -> Workload:
    """BERT-base's layers. It has no dropout, since Inductor would draw other masks and could not be checked."""
    transformers = importlib.import_module("transformers")
    config = transformers.BertConfig(num_hidden_layers=4, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    encoder, x = transformers.BertModel(config).encoder, torch.randn(32, 512, 768, requires_grad=True)
    return Workload(encoder, lambda model: model(x).last_hidden_state, lambda model: model.layer, autocasts=True)


def _diffusers(name: str, blocks: str, settings: dict[str, Any], **arguments: Any) -> Workload:
    model = getattr(importlib.import_module("diffusers"), name)(**settings)
    return Workload(model, lambda model: model(**arguments).sample, lambda model: getattr(model, blocks), trains=False)


def _sd3() -> Workload:
    """SD3.5 Large on 1024 × 1024, with guidance."""
    settings = {"num_layers": 4, "num_attention_heads": 38, "caption_projection_dim": 2432, "qk_norm": "rms_norm"}
    return _diffusers(
        "SD3Transformer2DModel",
        "transformer_blocks",
        settings,
        hidden_states=_randn(2, 16, 128, 128),
        encoder_hidden_states=_randn(2, 333, 4096),
        pooled_projections=_randn(2, 2048),
        timestep=torch.ones(2),
    )


def _wan() -> Workload:
    """It has a time step for each of its 7,040 tokens."""
    settings = {"num_layers": 4, "num_attention_heads": 24, "in_channels": 48, "out_channels": 48, "ffn_dim": 14336}
    return _diffusers(
        "WanTransformer3DModel",
        "blocks",
        settings,
        hidden_states=_randn(1, 48, 8, 44, 80),
        timestep=torch.ones(1, 7040),
        encoder_hidden_states=_randn(1, 512, 4096),
    )


def _cogvideo() -> Workload:
    """The 5B model, on 4 latent frames of 480 × 720, with guidance."""
    angles = torch.randn(4 * 30 * 45, 32).repeat_interleave(2, -1)
    return _diffusers(
        "CogVideoXTransformer3DModel",
        "transformer_blocks",
        {"num_layers": 4, "num_attention_heads": 48, "use_rotary_positional_embeddings": True},
        hidden_states=_randn(2, 4, 16, 60, 90),
        encoder_hidden_states=_randn(2, 226, 4096),
        timestep=torch.ones(2),
        image_rotary_emb=(angles.cos(), angles.sin()),
    )


def _timm(name: str, batch: int, pixels: int) -> Workload:
    model = importlib.import_module("timm").create_model(name, depth=4, num_classes=0)
    images = torch.randn(batch, 3, pixels, pixels)
    return Workload(model, lambda model: model(images), autocasts=True)


def _convnext() -> Workload:
    model = importlib.import_module("timm").create_model("convnextv2_base", depths=(2, 2, 2, 2), num_classes=0)
    images = torch.randn(64, 3, 224, 224).to(memory_format=torch.channels_last)

    def blocks_of(model: Any) -> list[Any]:
        return [block for stage in model.stages for block in stage.blocks]

    return Workload(model.to(memory_format=torch.channels_last), lambda model: model(images), blocks_of, autocasts=True)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    NANO: _nano,
    FAST: _fast,
    "DiT, training": _dit,
    MAMBA: _mamba,
    BERT: _bert,
    "SD3.5": _sd3,
    "Wan 2.2 5B": _wan,
    "CogVideoX": _cogvideo,
    "DINOv3, training under autocast": functools.partial(_timm, "vit_large_patch16_dinov3", 64, 256),
    "EVA02, training under autocast": functools.partial(_timm, "eva02_large_patch14_224", 64, 224),
    "SigLIP, training under autocast": functools.partial(_timm, "vit_so400m_patch14_siglip_224", 64, 224),
    CONVNEXT: _convnext,
}


def _step(workload: Workload, model: Any) -> list[Tensor]:
    """The output, and in training the gradients."""
    with torch.set_grad_enabled(workload.trains), torch.autocast("cuda", torch.bfloat16, enabled=workload.autocasts):
        y = workload.call(model)
    if not workload.trains:
        return [y]
    return [y, *torch.autograd.grad(y, [*model.parameters()], y.detach(), allow_unused=True, materialize_grads=True)]


def checked_steps(make: Callable[[], Workload], most_error: float = 0.03) -> dict[str, Callable[[], list[Tensor]]]:
    """A step of each variant, which has run once and given stock's results."""
    with torch.device("cuda"):
        workload = make()
    stock = with_uneven_norms(workload.model).train(workload.trains)
    stock = stock if workload.autocasts else stock.bfloat16()
    models = {name: variant(name, stock, workload.blocks_of).model for name in (STOCK, FUSED, COMPILED)}
    steps = {name: functools.partial(_step, workload, model) for name, model in models.items()}
    wanted = steps[STOCK]()
    for name in (FUSED, COMPILED):
        check_results(name, steps[name](), wanted, leading=1, most_error=most_error)
    return {**steps}


def _measure(make: Callable[[], Workload]) -> dict[str, Any]:
    torch.compiler.reset()
    torch.cuda.empty_cache()
    return {"µs": busy_microseconds(checked_steps(make))}


def _glue_over_compiled(row: dict[str, Any]) -> float:
    return float(row["µs"][FUSED]["glue"] / row["µs"][COMPILED]["glue"])


def _bars(rows: Rows) -> Iterator[Bar]:
    rows = [row for row in rows if row["name"] != CONVNEXT]
    for row in rows:
        yield Bar(f"{row['name']}, glue over compiled stock's", _glue_over_compiled(row), _LIMITS.get(row["name"], 1.6))
    if len(rows) == len(WORKLOADS) - 1:
        mean = statistics.geometric_mean(_glue_over_compiled(row) for row in rows if row["name"] not in (MAMBA, BERT))
        yield Bar("other idioms, geometric mean of the glue over compiled stock's", mean, 1.35)


def table(rows: Rows) -> Table:
    names = (STOCK, FUSED, COMPILED)
    yield ["ms, in all (glue)", *names, "glue over compiled"]
    for row in rows:
        cells = [f"{row['µs'][name]['all'] / 1000:.1f} ({row['µs'][name]['glue'] / 1000:.2f})" for name in names]
        yield [row["name"], *cells, f"{_glue_over_compiled(row):.2f}"]


SECTION = Section({name: functools.partial(_measure, make) for name, make in WORKLOADS.items()}, table, _bars)
