"""What fine-tuning brings: a layer's own checkpoint, transformers' recording hooks, accelerate's hooks and QLoRA."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import cupy_rmsnorm.torch as ours

from ...support.fusing import (
    ADD,
    BF16,
    ROTATION,
    SWIGLU,
    Norm,
    assert_as_stock,
    assert_near,
    fusions,
    needs_fusing,
    uneven,
)
from ...support.models import small_model

transformers = pytest.importorskip("transformers")
pytestmark = [needs_fusing, pytest.mark.filterwarnings("ignore::FutureWarning")]
needs_checkpoints = pytest.mark.skipif(torch.__version__ < "2.8", reason="it cannot say whose a checkpoint's hooks are")
F32 = torch.float32


def twins(stock):
    fused = copy.deepcopy(stock)
    return fused, stock, ours.patch(fused, fuse="always")


def language(model, length=6, **options):
    tokens = torch.arange(2 * length, device=model.device).view(2, length) * 7 % 93 + 3
    return model(tokens, **options)


def logits(model, length=6):
    return language(model, length).logits


def assert_whole(report, watched=0):
    """Up to `watched` calls ran unfused, to see what an untraced layer returns."""
    records = report.log.calls_by_class.values()
    assert not any(each.is_part or each.by_parts for each in records), str(report)
    assert sum(each.unfused.total() for each in records) <= watched < sum(each.calls for each in records), str(report)


# ---- A checkpoint that the layer starts.


def step(model, run, *arguments):
    """A reentrant checkpoint allows no `autograd.grad`."""
    torch.manual_seed(3)
    model.zero_grad()
    (y := run(model, *arguments)).float().square().mean().backward()
    return [y, *(each.grad for each in model.parameters() if each.requires_grad)]


def assert_steps_as_stock(fused, stock, run, *arguments):
    for found, wanted in zip(step(fused, run, *arguments), step(stock, run, *arguments), strict=True):
        assert_near(found, wanted, 1e-3)


@needs_checkpoints
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_transformers_checkpoint_with_dropout(kernel_device, is_reentrant):
    stock = uneven(small_model("Qwen3", attention_dropout=0.3), kernel_device, F32).train()
    stock.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    fused, stock, report = twins(stock)
    for length in (6, 9):
        assert_steps_as_stock(fused, stock, logits, length)
    assert_whole(report)
    assert fusions(report)[ADD] and fusions(report)[ROTATION]


@needs_checkpoints
def test_a_checkpointed_layer_keeps_no_more_than_stocks(kernel_device):
    stock = uneven(small_model("Qwen3"), kernel_device, F32).train()
    stock.gradient_checkpointing_enable({"use_reentrant": False})
    fused, stock, report = twins(stock)

    def saved_bytes(model):
        saved = {}
        hooks = lambda each: saved.setdefault(each.data_ptr(), each), lambda each: each
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            model.model(torch.ones(2, 40, dtype=torch.long, device=kernel_device))
        return sum(each.nbytes for each in saved.values())

    assert 0 < saved_bytes(fused) <= saved_bytes(stock)
    assert_whole(report)


class Residual(nn.Module):
    """It checkpoints a method of its own, as many diffusion and vision models do."""

    def __init__(self):
        super().__init__()
        self.norm, self.a, self.b, self.checkpoints = Norm(32), nn.Linear(32, 32), nn.Linear(32, 32), True

    def forward(self, x):
        return checkpoint(self._forward, x, use_reentrant=False) if self.checkpoints else self._forward(x)

    def _forward(self, x):
        total = x + F.dropout(self.a(x), 0.3)
        return total + self.b(self.norm(total))


@needs_checkpoints
def test_a_method_in_a_checkpoint(kernel_device):
    fused, stock, report = twins(uneven(nn.Sequential(Residual(), Residual()), kernel_device, F32))
    x = torch.randn(3, 32, device=kernel_device)
    assert_steps_as_stock(fused, stock, lambda model: model(x))
    assert report.share_fused == 1 and fusions(report)[ADD] and "Residual's `_forward`" in str(report), str(report)
    assert_steps_as_stock(pickle.loads(pickle.dumps(fused)), stock, lambda model: model(x))
    ours.unpatch(fused)
    assert vars(fused[0]).keys() == vars(stock[0]).keys()

    ours.patch(fused, fuse="always"), fused(x)
    gc.collect()
    weight = weakref.ref(fused[0].a.weight)
    del fused
    assert weight() is None


# ---- Recorded outputs.


def hidden_states(model):
    return torch.stack(language(model, output_hidden_states=True).hidden_states)


def test_hidden_states_and_the_calls_after_them(kernel_device, graphs):
    fused, stock, report = twins(uneven(small_model("Qwen3"), kernel_device, F32))
    for run in (logits, hidden_states, logits):
        assert_as_stock(fused, stock, run)
    assert_whole(report)
    assert len({len(each.nodes) for each in graphs}) == 1  # the idle hooks add nothing to a graph


@pytest.mark.parametrize(
    ("family", "config", "name"),
    [
        ("Qwen3", {"attn_implementation": "eager"}, "attentions"),
        (
            "Qwen3Moe",
            {"num_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "batched_mm"},
            "router_logits",
        ),
    ],
)
def test_outputs_that_are_recorded_inside_a_block(kernel_device, family, config, name):
    fused, stock, report = twins(uneven(small_model(family, **config), kernel_device, F32))

    def recorded(model):
        found = language(model, **{f"output_{name}": True})[name]
        assert len(found) == 2
        return torch.stack(found)

    for run in (recorded, logits, recorded):
        assert_as_stock(fused, stock, run)
    assert_whole(report)


def test_llavas_vision_tower(kernel_device):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=small_model("Llama").config, image_token_index=95, image_seq_length=4
    )
    fused, stock, report = twins(uneven(transformers.LlavaForConditionalGeneration(config), kernel_device, F32))
    tokens = torch.tensor([[3, 95, 95, 95, 95, 7]], device=kernel_device)
    pixels = torch.randn(1, 3, 8, 8, device=kernel_device)
    assert_as_stock(fused, stock, lambda model: model(tokens, pixel_values=pixels).logits)
    assert_whole(report)
    assert report.log.calls_by_class["CLIPEncoderLayer"].fused == 3


# ---- accelerate.


def dispatched(device, **options):
    accelerate = pytest.importorskip("accelerate")
    stock = uneven(small_model("Qwen3"), device, F32)
    fused = copy.deepcopy(stock)

    def dispatch():
        if options:
            return accelerate.cpu_offload(fused, torch.device(device))
        return accelerate.dispatch_model(fused, {"": 0 if device == "cuda" else "cpu"}, force_hooks=True)

    return fused, stock, dispatch


@pytest.mark.parametrize("patches_first", [False, True])
def test_accelerates_hooks_on_one_device(kernel_device, patches_first):
    fused, stock, dispatch = dispatched(kernel_device)
    report = ours.patch(fused, fuse="always") if patches_first else None
    dispatch()
    report = report or ours.patch(fused, fuse="always")
    assert hasattr(fused.model.layers[0].mlp.up_proj, "_hf_hook")
    assert_as_stock(fused, stock, logits)
    assert_whole(report)
    assert fusions(report)[ADD] and fusions(report)[ROTATION]

    fused.model.layers[1].mlp._hf_hook.no_grad = True
    logits(fused).sum().backward()
    assert fused.model.layers[1].mlp.up_proj.weight.grad is None
    assert "`AlignDevicesHook` of accelerate.hooks" in str(report)


@torch.no_grad()
def test_accelerates_offloading_is_named(kernel_device):
    fused, stock, dispatch = dispatched(kernel_device, offloads=True)
    report = ours.patch(dispatch(), fuse="always")
    tokens = torch.arange(6, device=kernel_device)[None]
    assert_near(fused(tokens).logits, stock(tokens).logits, 1e-4)
    assert report.share_fused == 0 and "accelerate offloads its weights" in str(report), str(report)


# ---- Layers that cannot be traced.


@needs_checkpoints
@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=pytest.mark.thorough)])
def test_qlora(kernel_device, tmp_path, bits):
    peft, _ = pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    uneven(small_model("Qwen3", intermediate_size=128), "cpu").save_pretrained(tmp_path)
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    quantization = transformers.BitsAndBytesConfig(**settings if bits == 4 else {"load_in_8bit": True})

    def loaded():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=quantization, device_map={"": kernel_device}, dtype=BF16, use_kernels=False
        )
        model = peft.prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": False})
        config = peft.LoraConfig(target_modules="all-linear", r=4, lora_dropout=0.1, init_lora_weights=False)
        return peft.get_peft_model(model, config).train()

    fused, stock = loaded(), loaded()
    report = ours.patch(fused, fuse="always")
    for length in (6, 9):
        for found, wanted in zip(step(fused, logits, length), step(stock, logits, length), strict=True):
            assert_near(found, wanted, 0.02)
    assert_whole(report, watched=2)
    assert fusions(report)[ADD] and fusions(report)[SWIGLU]


@pytest.mark.parametrize("implementation", [None, "eager"])
@pytest.mark.parametrize("dtype", [F32, torch.float16, BF16], ids=str)
@pytest.mark.sampled(5)
@torch.no_grad()
def test_the_prompt_of_a_mixture_of_experts(kernel_device, dtype, implementation):
    config = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 16}
    stock = small_model("Qwen3Moe", **config, experts_implementation=implementation)
    fused, stock, report = twins(uneven(stock, kernel_device, dtype).eval())
    for length in (40, 50):
        assert_near(logits(fused, length), logits(stock, length), 1e-4 if dtype == F32 else 0.01)
    calls = report.log.calls_by_class["Qwen3MoeDecoderLayer"]
    assert calls.fused >= 3 and not calls.by_parts and fusions(report)[ADD], str(report)


# ---- What `patch` takes.

NORMS = {"rms": lambda x: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)}


class Indirect(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.kind = nn.Linear(32, 32), nn.Linear(32, 32), "rms"

    def forward(self, x):
        total = x + self.a(x)
        return total + self.b(NORMS[self.kind](total))


def test_a_norm_in_a_function_that_the_block_does_not_name(kernel_device):
    fused, stock, report = twins(nn.Sequential(Indirect(), Indirect()).to(kernel_device))
    x = torch.randn(3, 32, device=kernel_device)
    assert_as_stock(fused, stock, lambda model: model(x))
    assert report.share_fused == 1 and fusions(report)[ADD], str(report)


def test_a_pipeline_of_transformers(kernel_device):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(96)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    pipeline = transformers.pipeline("text-generation", small_model("Qwen3"), tokenizer=tokenizer, device=kernel_device)
    wanted = pipeline("5 6 7", max_new_tokens=3, do_sample=False)
    report = ours.patch(pipeline, fuse="always", exclude="model.norm")
    assert pipeline("5 6 7", max_new_tokens=3, do_sample=False) == wanted
    assert len(report.patched) == 8 and report.share_fused == 1
    ours.unpatch(pipeline)
    assert "patched" not in repr(pipeline.model)
