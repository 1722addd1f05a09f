"""Training steps as fine-tuning runs them: checkpointed, after hidden states were asked for, and with QLoRA."""

import copy
import functools
import importlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import cupy_rmsnorm.torch as ours

from ..harness.section import Bar, Rows, Section, Table
from ..harness.timing import elapsed_turns, median_milliseconds, median_ratio
from ..harness.variants import FUSED, PATCH, STOCK
from ..models.qwen import with_uneven_norms

COMPARED = "the same, compared"
_NOT_REENTRANT = {"use_reentrant": False}


class Layers(NamedTuple):
    """A model of a few layers, with a small vocabulary and no head."""

    family: str
    depth: int
    tokens: tuple[int, int]
    hidden: int
    inner: int
    heads: int

    def built(self, device: str) -> Any:
        transformers = importlib.import_module("transformers")
        config = getattr(transformers, f"{self.family}Config")(
            num_hidden_layers=self.depth, hidden_size=self.hidden, intermediate_size=self.inner,
            num_attention_heads=self.heads, num_key_value_heads=8, head_dim=128, vocab_size=128, use_cache=False,
        )  # fmt: skip
        with torch.device(device):
            return with_uneven_norms(transformers.AutoModel.from_config(config)).bfloat16().train()


_LLAMA = Layers("Llama", 3, (2, 2048), hidden=4096, inner=14336, heads=32)
_QWEN = Layers("Qwen3", 8, (8, 2048), hidden=1024, inner=3072, heads=16)


def _copy_of(model: Any) -> Any:
    """It shares the weights."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def _step(model: Any, tokens: Tensor) -> list[Tensor]:
    """The output and the last parameter's gradient."""
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=hasattr(model, "peft_config")):
        y = model(input_ids=tokens).last_hidden_state
    trained = [each for each in model.parameters() if each.requires_grad]
    return [y.detach(), torch.autograd.grad(y, trained, y.detach().flip(-1))[-1]]


def _race(layers: Layers, stock: Any, models: dict[str, Any], device: str) -> dict[str, Any]:
    """`models` are plain `patch`'s, the one to fuse, and perhaps a fused one to compare it with."""
    tokens = torch.randint(128, layers.tokens, device=device)
    reports = {name: ours.patch(each, fuse=name != PATCH) for name, each in models.items()}
    wanted = _step(stock, tokens)
    for name, model in models.items():
        _step(model, tokens)
        for found, right in zip(_step(model, tokens), wanted, strict=True):
            error = (found - right).float().norm() / right.float().norm()
            assert error < 0.05, f"{name} differs from stock by {error:.3f}"
    times = elapsed_turns(
        {name: functools.partial(_step, each, tokens) for name, each in {STOCK: stock, **models}.items()}, 9
    )
    for name in reports.keys() - {PATCH}:
        assert reports[name].share_fused > 0.95 and "by parts" not in str(reports[name]), str(reports[name])
    return {
        "ms": median_milliseconds(times),
        "over": median_ratio(times, FUSED, COMPARED if COMPARED in times else PATCH),
    }


def _checkpointed(layers: Layers, device: str = "cuda") -> dict[str, Any]:
    stock = layers.built(device)
    wrapped = _copy_of(stock)
    wrapped.layers = torch.nn.ModuleList(map(checkpoint_wrapper, wrapped.layers))
    models = {PATCH: _copy_of(stock), FUSED: _copy_of(stock)}
    for each in (stock, *models.values()):
        each.gradient_checkpointing_enable(_NOT_REENTRANT)
    return _race(layers, stock, models | {COMPARED: wrapped}, device)


def _after_hidden_states(layers: Layers, device: str = "cuda") -> dict[str, Any]:
    stock = layers.built(device)
    models = {name: _copy_of(stock) for name in (PATCH, FUSED, COMPARED)}
    for each in (stock, models[PATCH], models[FUSED]):
        each(torch.zeros(1, 4, dtype=torch.long, device=device), output_hidden_states=True)
    return _race(layers, stock, models, device)


def _qlora(layers: Layers, device: str = "cuda") -> dict[str, Any]:
    transformers, peft = importlib.import_module("transformers"), importlib.import_module("peft")
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )

    # transformers copies weights to the GPU from other threads, which use the default stream, so loading uses it too.
    default_stream = torch.cuda.default_stream() if device == "cuda" else None
    with tempfile.TemporaryDirectory() as folder, torch.cuda.stream(default_stream):
        layers.built(device).save_pretrained(folder)
        model = transformers.AutoModel.from_pretrained(
            folder, quantization_config=quantization, device_map={"": device}, dtype=torch.bfloat16, use_kernels=False
        )
        model = peft.prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs=_NOT_REENTRANT)
        stock = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", r=16)).train()
    if default_stream:
        default_stream.synchronize()
    return _race(layers, stock, {name: _copy_of(stock) for name in (PATCH, FUSED)}, device)


class _Row(NamedTuple):
    measure: Callable[[], dict[str, Any]]
    compared_with: str
    most: float


_WRAPPER = "torch's checkpoint wrapper"
_ROWS = {
    "3 layers of Llama-3-8B, checkpointed": _Row(functools.partial(_checkpointed, _LLAMA), _WRAPPER, 1.02),
    "8 layers of Qwen3-0.6B, checkpointed": _Row(functools.partial(_checkpointed, _QWEN), _WRAPPER, 1.02),
    # One percent is the noise between two copies of a model.
    "8 layers of Qwen3-0.6B, after hidden states": _Row(
        functools.partial(_after_hidden_states, _QWEN), "a model that never returned them", 1.01
    ),
    "8 layers of Qwen3-0.6B, QLoRA": _Row(functools.partial(_qlora, _QWEN), PATCH, 1.0),
}


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        _, other, most = _ROWS[row["name"]]
        yield Bar(f"{row['name']}, {FUSED} over {other}", row["over"], most)


def _table(rows: Rows) -> Table:
    yield ["ms a step", STOCK, PATCH, FUSED, "compared with", "time over that"]
    for row in rows:
        times = [f"{row['ms'][name]:.1f}" for name in (STOCK, PATCH, FUSED)]
        yield [row["name"], *times, _ROWS[row["name"]].compared_with, f"{row['over']:.3f}"]


SECTION = Section({name: row.measure for name, row in _ROWS.items()}, _table, _bars)
