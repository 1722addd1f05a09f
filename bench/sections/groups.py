"""GroupNorm with SiLU in both layouts, a LayerNorm of very wide rows, and image models that are built on GroupNorm."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cupy_rmsnorm.torch as ours

from ..harness import contestants
from ..harness.race import OURS, STREAM, Row, race, totals_bars, totals_table
from ..harness.section import Bar, Rows, Section, Table
from ..harness.timing import busy_microseconds
from ..harness.variants import COMPILED, FUSED, STOCK
from ..harness.workloads import EPS, Workload
from . import idioms

EAGER, INDUCTOR, GROUPS = "eager", "Inductor", 32
SHAPES = [(1, 128, 1024, 1024), (1, 512, 256, 256), (2, 320, 128, 128), (2, 1280, 32, 32), (1, 128, 9, 256, 256)]
_LEAST_BYTES = 20e6  # of x, for the bars over the stream
WIDE, WIDE_SHAPE = "LayerNorm, 32 × 4194304", (32, 1 << 22)
VAE, UNET = "Flux's VAE, decoding 1024 × 1024", "SDXL's UNet, 1024 × 1024 with guidance"


def _ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return ours.group_norm(x, GROUPS, weight, bias, EPS, post_activation="silu")


def _formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, GROUPS, weight, bias, EPS))


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def _workload(shape: tuple[int, ...], is_channels_last: bool) -> Workload:
    name = " × ".join(map(str, shape)) + (", channels last" if is_channels_last else "")
    lay_out = _channels_last if is_channels_last else Tensor.contiguous
    return Workload(
        name,
        shape,
        ours=_ours,
        formula=_formula,
        parameters=(shape[1:2],) * 2,
        lay_out_inputs=lambda tensors: [lay_out(tensors[0]), *tensors[1:]],
        lay_out_gradient=lay_out,
    )


WORKLOADS = [_workload(shape, is_channels_last) for is_channels_last in (False, True) for shape in SHAPES]
WORKLOADS.append(
    Workload(
        WIDE,
        WIDE_SHAPE,
        ours=lambda x, weight, bias: ours.layer_norm(x, x.shape[-1:], weight, bias, EPS),
        formula=lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias, EPS),
        parameters=(WIDE_SHAPE[1:],) * 2,
    )
)


def rivals(workload: Workload) -> dict[str, contestants.Contestant]:
    if workload.name == WIDE:
        return {}
    return {EAGER: contestants.by_autograd(workload.formula), INDUCTOR: contestants.inductor(workload)}


def _measure(workload: Workload) -> Row:
    row = race(workload, rivals(workload))
    assert not row["left_out"], row["left_out"]
    return row


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in (row for row in rows if row["name"] != WIDE):  # no model has that shape
        limits = {STREAM: (1.8, 1.9)} if row["bytes"]["forward"] >= 2 * _LEAST_BYTES else {}
        limits |= dict.fromkeys((INDUCTOR, EAGER), (1.0, 1.0))
        yield from totals_bars(f"GroupNorm, {row['name']}", row, OURS, limits)


def _table(rows: Rows) -> Table:
    return totals_table(rows, (STREAM, OURS, INDUCTOR, EAGER))


# ---- Whole models.


def _blocks_of(model: Any) -> list[Any]:
    kinds = ("ResnetBlock2D", "BasicTransformerBlock")
    return [each for each in model.modules() if type(each).__name__ in kinds]


def _vae() -> idioms.Workload:
    model = importlib.import_module("diffusers").AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        latent_channels=16,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
    latents = torch.randn(1, 16, 128, 128, dtype=torch.bfloat16)
    return idioms.Workload(model, lambda model: model.decode(latents).sample, _blocks_of, trains=False)


def _unet() -> idioms.Workload:
    model = importlib.import_module("diffusers").UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
    )
    latents, text = (torch.randn(shape, dtype=torch.bfloat16) for shape in ((2, 4, 128, 128), (2, 77, 2048)))
    time = torch.ones(2)
    return idioms.Workload(model, lambda model: model(latents, time, text).sample, _blocks_of, trains=False)


MODELS = {VAE: _vae, UNET: _unet}


def _measure_model(name: str) -> dict[str, Any]:
    torch.compiler.reset()
    torch.cuda.empty_cache()
    return {"µs": busy_microseconds(model_steps(name), turns=3)}


def model_steps(name: str) -> dict[str, Any]:
    # Blocks of one class come in more sizes than Dynamo would compile for.
    with torch._dynamo.config.patch(recompile_limit=64):
        return idioms.checked_steps(MODELS[name], most_error=0.06)


def _models_bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        times = row["µs"]
        if row["name"] == VAE:
            yield Bar(f"{VAE}, speed over stock", times[STOCK]["all"] / times[FUSED]["all"], 2.1, at_least=True)
        else:
            yield Bar(f"{UNET}, glue over compiled stock's", times[FUSED]["glue"] / times[COMPILED]["glue"], 1.0)


SECTION = Section({each.name: functools.partial(_measure, each) for each in WORKLOADS}, _table, _bars)
MODELS_SECTION = Section({name: functools.partial(_measure_model, name) for name in MODELS}, idioms.table, _models_bars)
