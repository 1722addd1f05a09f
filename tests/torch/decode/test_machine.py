"""A state machine takes a model that replays and its stock twin through calls of `generate`, in any order.

CUPY_RMSNORM_TEST_EXAMPLES makes it run longer.
"""

import copy

import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from torch import nn

from ...support.decoding import SLIDING, assert_same, at_step, generate, needs_replaying, prompt, transformers, twins
from ...support.fusing import run_machines

pytestmark = needs_replaying


def _attention(model):
    return model.model.layers[0].self_attn


def _move_a_weight(model):
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.data = weight.data.flip(0)


def _swap_the_activation(model):
    mlp = model.model.layers[0].mlp
    mlp.act_fn = nn.SiLU() if isinstance(mlp.act_fn, nn.Tanh) else nn.Tanh()


def _toggle_a_hook(model):
    """The hook counts its calls, and the result shows the count."""
    norm, calls = model.model.norm, []
    if norm._forward_hooks:
        norm._forward_hooks.clear()
    else:
        norm.register_forward_hook(lambda module, args, y: calls.append(None) or y * (1 + len(calls) % 3))


CHANGES = {
    "nothing": lambda model: None,
    "write": lambda model: _attention(model).o_proj.weight.data.neg_(),
    "move": _move_a_weight,
    "attribute": lambda model: setattr(_attention(model), "scaling", 0.75 - _attention(model).scaling),
    "module": _swap_the_activation,
    "hook": _toggle_a_hook,
}
SETTINGS = {
    "greedy": {},
    "sampling": {"do_sample": True},
    "beams": {"num_beams": 2},
    "guidance": {"guidance_scale": 1.5, "do_sample": True},
    "hidden states": {"output_hidden_states": True},
    "static": {"cache_implementation": "static", "disable_compile": True},
}


class Twins(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        *self.models, self.report = twins("Gemma3", device, **SLIDING)
        self.device, self.results, self.conversations = device, [], None

    def call(self, tokens, step, change, mode, settings_of):
        results = []
        for number, model in enumerate(self.models):
            torch.manual_seed(len(self.results))
            with mode():
                results.append(generate(model, tokens, **at_step(step, CHANGES[change])(model), **settings_of(number)))
        self.results.append([(each.sequences, each.logits, each.hidden_states) for each in results])
        return results

    @rule(
        batch=st.sampled_from([1, 3]),
        length=st.integers(3, 9),
        tokens=st.integers(1, 16),
        kind=st.sampled_from([*SETTINGS]),
        step=st.integers(1, 8),
        change=st.sampled_from([*CHANGES]),
        mode=st.sampled_from([torch.no_grad, torch.inference_mode]),
    )
    def request(self, batch, length, tokens, kind, step, change, mode):
        given = prompt(self.device, 1 if kind == "guidance" else batch, length)
        found, wanted = self.call(tokens, step, change, mode, lambda _: {"given": given, **SETTINGS[kind]})
        assert_same(found.past_key_values, wanted.past_key_values)

    @rule()
    def start_a_conversation(self):
        cache = transformers.DynamicCache(config=self.models[1].config)
        self.conversations = [(prompt(self.device, 1)["input_ids"], copy.deepcopy(cache)) for _ in self.models]

    @precondition(lambda self: self.conversations)
    @rule(tokens=st.integers(1, 9), step=st.integers(1, 8), change=st.sampled_from([*CHANGES]))
    def take_a_turn(self, tokens, step, change):
        def settings_of(number):
            so_far, cache = self.conversations[number]
            return {"given": {"input_ids": so_far}, "past_key_values": cache}

        results = self.call(tokens, step, change, torch.no_grad, settings_of)
        self.conversations = [(each.sequences, each.past_key_values) for each in results]
        assert_same(*self.conversations)

    @rule(change=st.sampled_from([*CHANGES]))
    def change_between_calls(self, change):
        for model in self.models:
            CHANGES[change](model)

    @rule()
    def train(self):
        tokens = prompt(self.device)["input_ids"]
        for model in self.models:
            weight = model.model.layers[0].mlp.down_proj.weight
            weight.data -= 0.1 * torch.autograd.grad(model(tokens, labels=tokens).loss, weight)[0]

    def teardown(self):
        """Only now are the results compared, so that one which a later step overwrote shows."""
        for found, wanted in self.results:
            assert_same(found, wanted)


def test_a_model_that_replays_and_its_twin(quick_replay_device, monkeypatch):
    monkeypatch.setattr("cupy_rmsnorm.torch._decode.room._MOST_SPARE", 6)
    machines = run_machines(lambda: Twins(quick_replay_device))
    assert any(machine.report.share_replayed for machine in machines)
