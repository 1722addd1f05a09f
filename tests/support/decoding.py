"""What the tests of replayed steps share: a model with its stock twin, and the comparison of what they generate."""

import copy

import pytest
import torch
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours
from cupy_rmsnorm.torch._decode.eligibility import OLDEST_TRANSFORMERS

from .fusing import uneven
from .models import small_model

transformers = pytest.importorskip("transformers")
needs_replaying = pytest.mark.skipif(
    torch.__version__ < "2.7" or tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST_TRANSFORMERS,
    reason="replaying needs a later torch or transformers",
)
SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}


def sharpened(model, device, dtype=torch.float32):
    """With its initial weights, attention is nearly uniform, and a wrong key would hardly show."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and parameter.std() < 0.03 and "embed" not in name:
            parameter.data *= 4
    return uneven(model, device, dtype).eval()


def twins_of(stock):
    """The patched model, its stock twin, and the report."""
    replayed = copy.deepcopy(stock)
    return replayed, stock, ours.patch(replayed, cuda_graphs=True)


def twins(family, device, dtype=torch.float32, **config):
    return twins_of(sharpened(small_model(family, **config), device, dtype))


def prompt(device, batch=2, length=5, padding=2):
    """The first row of several is padded in front."""
    tokens = torch.arange(batch * length, device=device).view(batch, length) * 7 % 90 + 3
    mask = torch.ones_like(tokens)
    if batch > 1:
        mask[0, :padding] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def forced(_, so_far):
    """A token that depends on the position alone, so that a tie between two logits cannot part two models."""
    return [3 + len(so_far) * 11 % 90]


def generate(model, tokens=10, given=None, **settings):
    settings = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False} | settings
    if not settings["do_sample"] and "num_beams" not in settings:
        settings.setdefault("prefix_allowed_tokens_fn", forced)
    else:
        settings["min_new_tokens"] = tokens
    return model.generate(**(given or prompt(model.device)), max_new_tokens=tokens, **settings)


def assert_same(found, wanted, most=1e-3):
    """Of two results of generate, or of anything that they hold. `most` is each tensor's relative error."""
    assert type(found) is type(wanted)
    if isinstance(wanted, torch.Tensor) and wanted.is_floating_point():
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        assert torch.equal(found.isinf(), wanted.isinf())
        found, wanted = (each.double().nan_to_num(nan=torch.nan, posinf=0, neginf=0) for each in (found, wanted))
        assert (found - wanted).norm() <= most * wanted.norm()
    elif isinstance(wanted, torch.Tensor):
        close(found, wanted)
    elif isinstance(wanted, (list, tuple)):
        for each in zip(found, wanted, strict=True):
            assert_same(*each, most)
    elif isinstance(wanted, dict):
        assert_same(sorted(found.items()), sorted(wanted.items()), most)
    elif type(wanted).__module__.startswith("transformers") and not isinstance(wanted, type):
        assert_same(vars(found), vars(wanted), most)
    else:
        assert found == wanted


def assert_generates_as_stock(replayed, stock, settings_of=lambda model: {}, most=1e-3, **settings):
    """Tokens, every step's logits, and the cache at the end. `settings_of` gives those that each model needs anew."""
    results = []
    for model in (replayed, stock):
        torch.manual_seed(1)
        results.append(generate(model, **settings, **settings_of(model)))
    assert_same(*results, most)
    return results


def at_step(step, change):
    """Settings with a logits processor that calls `change(model)` once, before that step."""

    def settings_of(model):
        calls = []

        def processor(tokens, scores):
            calls.append(None)
            if len(calls) == step:
                change(model)
            return scores

        return {"logits_processor": [processor]}

    return settings_of


def replays(report):
    return round(report.share_replayed * report.log.steps.total())
