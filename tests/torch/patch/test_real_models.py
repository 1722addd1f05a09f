"""Real weights, whose activations have huge outliers."""

import copy
import functools
from pathlib import Path

import numpy as np
import pytest
import torch

import cupy_rmsnorm.torch as ours
from cupy_rmsnorm._arrays.kinds import to_numpy

from ...support.oracle import Case, assert_within_bounds, check

pytestmark = pytest.mark.download
SMOL, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
PROMPT = "The quick brown fox jumps over the lazy dog, and then it runs home because"
# Kept, so that a machine without a network can be given it.
CAPTURED = Path(__file__).parents[3] / "build" / "real_activations.pt"


def load(name, dtype):
    import transformers

    kind = transformers.AutoModelForCausalLM if name == SMOL else transformers.AutoModelForSeq2SeqLM
    return kind.from_pretrained(name, dtype=dtype), transformers.AutoTokenizer.from_pretrained(name)


@functools.cache
def captured():
    """x, weight, y and dy of every norm, in bfloat16."""
    if not CAPTURED.exists():
        (model, tokenizer), seen = load(SMOL, torch.bfloat16), []
        for module in (module for module in model.modules() if type(module).__name__.endswith("RMSNorm")):
            module.register_forward_hook(
                lambda norm, inputs, y: seen.append((inputs[0], norm.weight, y, norm.variance_epsilon))
            )
        tokens = tokenizer(PROMPT, return_tensors="pt").input_ids
        gradients = torch.autograd.grad(model(tokens, labels=tokens).loss, [y for _, _, y, _ in seen])
        norms = [
            {"x": x.detach(), "weight": weight.detach(), "y": y.detach(), "dy": dy, "eps": eps}
            for (x, weight, y, eps), dy in zip(seen, gradients, strict=True)
        ]
        CAPTURED.parent.mkdir(exist_ok=True)
        torch.save(norms, partial := CAPTURED.with_suffix(f".{id(norms)}"))
        partial.replace(CAPTURED)
    return torch.load(CAPTURED)


def hold_to_the_model(compute):
    same = []
    for norm in captured():
        arrays = {name: to_numpy(name, norm[name]) for name in ("x", "weight", "dy")}
        compute(norm, arrays, {"eps": norm["eps"], "rounding": "once"})
        same.append(
            compute(norm, arrays, {"eps": norm["eps"], "rounding": "before_weight"}) == to_numpy("y", norm["y"])
        )
    largest = max(norm["x"].abs().max().item() for norm in captured())
    print(f"{len(same)} norms, inputs up to {largest:.0f}: {np.sum(same)} of {np.size(same)} have the model's bits")
    assert np.mean(same) >= 0.999


def test_real_activations_through_the_array_api(backend):
    hold_to_the_model(lambda norm, arrays, options: check(backend, Case(norm["x"].shape, options=options), arrays)["y"])


def test_real_activations_through_torch(device):
    def compute(norm, arrays, options):
        x, weight = (norm[name].to(device, copy=True).requires_grad_() for name in ("x", "weight"))
        y = ours.rms_norm(x, weight.shape, weight, **options)
        y.backward(norm["dy"].to(device))
        found = {name: to_numpy(name, each) for name, each in {"y": y, "dx": x.grad, "dweight": weight.grad}.items()}
        assert_within_bounds(found, "plain", arrays, **options)
        return found["y"]

    hold_to_the_model(compute)


for_each_model = pytest.mark.parametrize(
    ("name", "prompt", "count"), [(SMOL, PROMPT, 61), (T5, f"translate English to German: {PROMPT}", 32)]
)


def logits_along(model, given, tokens):
    """Each step's logits, when `generate` is made to choose these tokens."""
    settings = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**given, **settings, prefix_allowed_tokens_fn=lambda _, so_far: [tokens[len(so_far)]])
    return torch.cat(output.logits).float()


def patch_and_compare_choices(model, given, **options):
    """In bfloat16 two tokens can be nearer than stock's own rounding error, and then a sum's order decides.

    SmolLM2 has such steps on PROMPT, one of them an exact tie. Every other choice must be stock's.
    """
    tokens = model.generate(**given)[0].tolist()
    stock, exact = (logits_along(each, given, tokens) for each in (model, copy.deepcopy(model).float()))
    report = ours.patch(model, **options)
    found = logits_along(model, given, tokens)
    assert (found - exact).norm() < 1.5 * (stock - exact).norm()
    best, second = stock.topk(2).values.unbind(-1)
    is_clear = best - second > 2 * (stock - exact).abs().amax(-1)
    assert is_clear.float().mean() >= 0.5
    assert found.argmax(-1)[is_clear].tolist() == stock.argmax(-1)[is_clear].tolist()
    return report


@for_each_model
def test_greedy_generation_gives_the_same_tokens(device, name, prompt, count):
    model, tokenizer = load(name, torch.float32)
    tokens = tokenizer(prompt, return_tensors="pt").to(device)
    wanted = model.to(device).generate(**tokens, max_new_tokens=24, do_sample=False)
    assert len(ours.patch(model).patched) == count
    assert model.generate(**tokens, max_new_tokens=24, do_sample=False).tolist() == wanted.tolist()


@for_each_model
def test_bfloat16_keeps_every_clear_choice(device, name, prompt, count):
    model, tokenizer = load(name, torch.bfloat16)
    given = {**tokenizer(prompt, return_tensors="pt").to(device), "do_sample": False, "max_new_tokens": 24}
    assert len(patch_and_compare_choices(model.to(device), given).patched) == count


@pytest.mark.parametrize("use_cache", [True, False])
def test_fusing_keeps_every_clear_choice(kernel_device, use_cache):
    model, tokenizer = load(SMOL, torch.bfloat16)
    given = {**tokenizer(PROMPT, return_tensors="pt").to(kernel_device), "use_cache": use_cache, "do_sample": False}
    report = patch_and_compare_choices(model.to(kernel_device), given | {"max_new_tokens": 12}, fuse="always")
    assert len(report.fused) == 3 and report.share_fused == 1


@pytest.mark.parametrize(("name", "prompt"), [(SMOL, PROMPT), (T5, f"translate English to German: {PROMPT}")])
def test_replaying_keeps_every_clear_choice(replay_device, name, prompt):
    model, tokenizer = load(name, torch.bfloat16)
    given = {**tokenizer(prompt, return_tensors="pt").to(replay_device), "do_sample": False, "max_new_tokens": 24}
    report = patch_and_compare_choices(model.to(replay_device), given, cuda_graphs=True)
    assert report.share_replayed > 0.9, str(report)
