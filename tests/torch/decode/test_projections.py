"""In a replayed step the norms, activations and adds run inside the projections, and the heads go into the cache."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cupy_rmsnorm.torch._decode import step

from ...support.decoding import (
    SLIDING,
    assert_generates_as_stock,
    generate,
    needs_replaying,
    prompt,
    replays,
    sharpened,
    twins,
    twins_of,
)
from ...support.launches import launches
from ...support.models import small_model

pytestmark = needs_replaying
BF16, thorough = torch.bfloat16, pytest.mark.thorough
PROJECTION, HEADS, NORM = "projection", "cached_heads", "fused_forward"


def launches_of_a_step(model, **settings):
    """Ours, in the step that is rehearsed. It is the second of the call."""
    marks = []
    with mock.patch.object(step, "KNOWN_HOMES", (*step.KNOWN_HOMES, launches.__module__)), launches() as launched:
        generate(model, 6, logits_processor=[lambda _, scores: marks.append(len(launched)) or scores], **settings)
    return launched[marks[0] : marks[1]]


@pytest.mark.parametrize(
    ("family", "config", "layer"),
    [
        ("Qwen3", {}, [PROJECTION, HEADS, PROJECTION, PROJECTION, PROJECTION]),
        ("Phi3", {}, [PROJECTION, HEADS, PROJECTION, PROJECTION, PROJECTION]),  # its projections are packed
        pytest.param("Qwen2", {}, [PROJECTION, HEADS, PROJECTION, PROJECTION, PROJECTION], marks=thorough),
        pytest.param(
            "Gemma3", SLIDING, [PROJECTION, HEADS, PROJECTION, NORM, PROJECTION, PROJECTION, NORM], marks=thorough
        ),
    ],
)
def test_the_launches_of_a_step(replay_device, family, config, layer):
    replayed, stock, report = twins(family, replay_device, BF16, **config)
    assert_generates_as_stock(replayed, stock, most=0.05)
    assert replays(report) == 8, str(report)
    assert launches_of_a_step(replayed) == [*layer, *layer, PROJECTION]


def test_a_batch_that_changes_from_call_to_call(replay_device):
    replayed, stock, _ = twins("Qwen3", replay_device)
    for batch in (2, 17, 3, 1):
        given = prompt(replay_device, batch)
        assert_generates_as_stock(replayed, stock, given=given, tokens=6)
        assert (PROJECTION in launches_of_a_step(replayed, given=given)) == (batch <= 16)


def test_under_a_lora_the_norm_is_folded_and_also_kept(replay_device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj", "down_proj"], r=4, init_lora_weights=False)
    replayed, stock, report = twins_of(sharpened(peft.get_peft_model(small_model("Qwen3"), config), replay_device))
    assert_generates_as_stock(replayed, stock)
    assert replays(report) == 8 and NORM not in launches_of_a_step(replayed), str(report)


def test_the_last_hidden_state_is_written_by_each_replay(replay_device):
    replayed, stock, report = twins("Qwen3", replay_device)
    assert_generates_as_stock(replayed, stock, output_hidden_states=True)
    assert replays(report) == 8, str(report)


class Lookalike(nn.Module):
    """An MLP whose forward is `body`."""

    def __init__(self, body):
        super().__init__()
        self.gate, self.up, self.packed = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 128)
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def _halves_swapped(m, x):
    first, second = m.packed(x).chunk(2, -1)
    return first * F.silu(second)


def _interleaved(m, x):
    both = m.packed(x)
    return F.silu(both[..., ::2]) * both[..., 1::2]


def _gate_read_again(m, x):
    gate = m.gate(x)
    return F.silu(gate) * m.up(x) + gate


def _written_between_two_layers(m, x):
    gate = m.gate(x)
    x.mul_(2)
    return F.silu(gate) * m.up(x)


def _scaled_add(m, x):
    return torch.add(m.gate(x).tanh(), m.up(x.cos()), alpha=0.5)


@pytest.mark.parametrize(
    "body", [_halves_swapped, _interleaved, _gate_read_again, _written_between_two_layers, _scaled_add]
)
def test_mlps_that_only_look_like_the_usual_one(replay_device, monkeypatch, body):
    monkeypatch.setattr(step, "KNOWN_HOMES", (*step.KNOWN_HOMES, __name__))
    model = small_model("Qwen3")
    for layer in model.model.layers:
        layer.mlp = Lookalike(body)
    replayed, stock, report = twins_of(sharpened(model, replay_device))
    assert_generates_as_stock(replayed, stock, tokens=6)
    assert replays(report) == 4 and "with q_proj, k_proj and v_proj" in str(report), str(report)


class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x * 0.5) + super().forward(x)


def test_a_head_that_reads_the_final_norm_in_other_ways(replay_device, monkeypatch):
    monkeypatch.setattr(step, "KNOWN_HOMES", (*step.KNOWN_HOMES, __name__))
    model = small_model("Qwen3")
    model.lm_head = Head(64, 96)
    replayed, stock, report = twins_of(sharpened(model, replay_device))
    assert_generates_as_stock(replayed, stock, tokens=6)
    assert replays(report) == 4, str(report)
