"""A step is replayed only if that skips nothing. Each test here fails without one of the checks."""

import contextlib
import copy
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from cupy_rmsnorm.torch._decode import eligibility, step

from ...support.decoding import (
    LINEAR,
    SLIDING,
    assert_generates_as_stock,
    at_step,
    generate,
    needs_replaying,
    prompt,
    replays,
    sharpened,
    transformers,
    twins,
    twins_of,
)
from ...support.models import small_model

pytestmark = needs_replaying


def assert_refused(models_and_report, words, *settings_of, **settings):
    *models, report = models_and_report
    assert_generates_as_stock(*models, *settings_of, **settings)
    assert report.share_replayed == 0 and words in str(report), str(report)


def assert_keeps_changing(models_and_report):
    *models, report = models_and_report
    assert_generates_as_stock(*models)
    assert "3 steps were not: the model, its arguments or torch's flags kept changing" in str(report), str(report)


@pytest.fixture
def as_a_library(monkeypatch, quick_replay_device):
    """This file's code counts as transformers' own, so that the checks behind that first one are reached."""
    monkeypatch.setattr(step, "KNOWN_HOMES", (*step.KNOWN_HOMES, __name__))


class Around(nn.Module):
    """It calls `change(self, y)` on a module's result."""

    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change, self.count = inner, change, 0

    def forward(self, x):
        return self.change(self, self.inner(x))


def twins_around(change, device, family="Llama", **config):
    model = sharpened(small_model(family, **config), device)
    model.model.layers[1].mlp = Around(model.model.layers[1].mlp, change)
    return twins_of(model)


def counting(module, y):
    module.count += 1
    return y * module.count


# ---- Python that a replay would skip.


@pytest.mark.parametrize("kind", ["forward", "pre", "global"])
def test_a_hook_that_has_no_python_of_its_own(quick_replay_device, kind):
    replayed, _, report = twins("Llama", quick_replay_device)
    mlp, seen = replayed.model.layers[0].mlp, {}
    with contextlib.ExitStack() as stack:
        register = {"pre": mlp.register_forward_pre_hook, "global": nn.modules.module.register_module_forward_pre_hook}
        hook = mock.Mock(return_value=None) if kind == "forward" else seen.__setitem__
        stack.enter_context(register.get(kind, mlp.register_forward_hook)(hook))
        generate(replayed)
    assert hook.call_count == 10 if kind == "forward" else mlp in seen
    assert report.share_replayed == 0 and "would not call it" in str(report)
    generate(replayed)
    assert replays(report) == 8


_calls = []


def noting(module, y):
    _calls.append(None)
    return y


@pytest.mark.parametrize("change", [counting, noting])
def test_code_of_the_users_own_inside_a_fused_block_runs_once_for_each_token(replay_device, change):
    *models, report = twins_around(change, replay_device)
    _calls.clear()
    assert_generates_as_stock(*models)
    assert len(_calls) == 20 or models[0].model.layers[1].mlp.count == 10
    assert report.share_replayed == 0 and f"from {__name__}" in str(report)


def test_a_replaced_function(quick_replay_device, monkeypatch):
    models = twins("Llama", quick_replay_device)
    home, calls = sys.modules[type(models[0]).__module__], []
    original = home.create_causal_mask
    monkeypatch.setattr(home, "create_causal_mask", lambda **given: calls.append(None) or original(**given))
    assert_refused(models, "<lambda>")
    assert len(calls) == 20


def test_a_refusal_that_the_model_swallows(quick_replay_device, as_a_library):
    unknown = eval("lambda: None", {"__name__": "elsewhere"})

    def change(module, y):
        with contextlib.suppress(BaseException):
            unknown()
        return y

    *models, report = twins("Llama", quick_replay_device)
    for model in models:
        model.lm_head = Around(model.lm_head, change)
    assert_refused((*models, report), "could not be followed")


def test_a_librarys_counter(quick_replay_device, as_a_library):
    assert_keeps_changing(twins_around(counting, quick_replay_device))


def test_state_outside_the_cache(quick_replay_device, as_a_library):
    def change(module, y):
        module.state.add_(1)
        if step.running.step:
            raise RuntimeError("as a later layer might")
        return y * module.state

    models = twins_around(change, quick_replay_device)
    for model in models[:2]:
        model.model.layers[1].mlp.state = torch.ones(1, device=quick_replay_device)
    assert_refused(models, "keeps a tensor in `state`")


@pytest.mark.gpu
def test_a_counter_on_the_cpu(monkeypatch):
    monkeypatch.setattr(step, "KNOWN_HOMES", (*step.KNOWN_HOMES, __name__))
    models = twins_around(lambda module, y: y * module.ticks.add_(1).item(), "cuda")
    for model in models[:2]:
        model.model.layers[1].mlp.ticks = torch.tensor(0)
    assert_keeps_changing(models)


def test_dynamic_rope(quick_replay_device):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    models = twins("Llama", quick_replay_device, rope_parameters=rope, max_position_embeddings=9)
    assert_refused(models, "dynamic RoPE")


def test_dropout_in_training_mode(quick_replay_device):
    models = twins("Llama", quick_replay_device)
    for model in models[:2]:
        model.model.norm = nn.Sequential(model.model.norm, nn.Dropout(0.3))
        model.train()
    assert_refused(models, "random numbers")


def test_a_dispatch_mode(quick_replay_device):
    *models, report = twins("Llama", quick_replay_device)
    counts = []
    for model in models:
        with FlopCounterMode(display=False) as counter:
            generate(model)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] and "torch mode" in str(report)


def test_a_compiled_part(quick_replay_device):
    models = twins("Llama", quick_replay_device)
    models[0].lm_head.compile(backend="eager")
    assert_refused(models, "lm_head is compiled")


# ---- Models and caches that a cache with room does not suit.


def test_a_window_that_only_the_cache_has(quick_replay_device):
    assert_refused(twins("Llama", quick_replay_device, sliding_window=7), "sliding window")


def test_attention_that_is_not_causal(quick_replay_device):
    assert_refused(twins("Llama", quick_replay_device, is_causal=False), "not causal")


def test_attention_that_takes_no_mask(quick_replay_device):
    transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])
    models = twins("Llama", quick_replay_device, attn_implementation="unmasked")
    assert_refused(models, "takes no mask", given=prompt(quick_replay_device, 1))


def test_a_model_that_counts_its_keys(quick_replay_device):
    config = transformers.GPTNeoConfig(
        vocab_size=96, hidden_size=32, num_layers=2, num_heads=2, window_size=4, attention_types=[[["local"], 2]]
    )
    config.eos_token_id = config.bos_token_id = None
    assert_refused(twins_of(sharpened(transformers.GPTNeoForCausalLM(config), quick_replay_device)), "fixed size")


def test_attention_weights(quick_replay_device):
    models = twins("Llama", quick_replay_device, attn_implementation="eager")
    assert_refused(models, "`attentions`", output_attentions=True)


@pytest.mark.parametrize("subclassed", ["cache", "layer"])
def test_a_subclass_of_the_cache(quick_replay_device, as_a_library, subclassed):
    class Layer(transformers.DynamicLayer):
        pass

    class Cache(transformers.DynamicCache):
        pass

    def settings_of(model):
        cache = Cache() if subclassed == "cache" else transformers.DynamicCache()
        cache.layer_class_to_replicate = Layer if subclassed == "layer" else transformers.DynamicLayer
        return {"past_key_values": cache, "return_dict_in_generate": False, "output_logits": False}

    assert_refused(twins("Llama", quick_replay_device), subclassed.title(), settings_of)


def test_a_step_that_skips_a_layer(quick_replay_device):
    skip = at_step(1, lambda model: setattr(model.config, "num_hidden_layers", 1))
    assert_refused(twins("Llama", quick_replay_device), "one token to each layer", skip)


def test_a_first_step_that_is_refused_halfway_leaves_linear_attentions_state(quick_replay_device):
    assert_refused(twins_around(noting, quick_replay_device, "Qwen3Next", **LINEAR), "`Around.forward`")


def test_an_old_transformers(quick_replay_device, monkeypatch):
    monkeypatch.setattr(eligibility, "OLDEST_TRANSFORMERS", (99, 0))
    assert_refused(twins("Llama", quick_replay_device), "needs transformers 99.0")


# ---- Changes in the middle of a call.


def _mlp(model):
    return model.model.layers[0].mlp


def _replace_parameter(model):
    _mlp(model).up_proj.weight = nn.Parameter(_mlp(model).up_proj.weight * 2)


def _move_weight(model):
    _kept.append(weight := _mlp(model).up_proj.weight.data)
    _mlp(model).up_proj.weight.data = weight * 2


def _transpose_weight(model):
    weight = model.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.t()


_kept = []
CHANGES = {
    "a parameter": _replace_parameter,
    "a weight's memory": _move_weight,
    "a weight's strides": _transpose_weight,
    "an attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "a module": lambda model: setattr(_mlp(model), "act_fn", nn.Tanh()),
    "a config": lambda model: setattr(model.config, "final_logit_softcapping", 0.1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_processor_changes_the_model(quick_replay_device, name):
    *models, report = twins("Gemma3", quick_replay_device, **SLIDING)
    assert_generates_as_stock(*models, at_step(5, CHANGES[name]), tokens=12)
    assert replays(report) == 9 and "changed during the call" in str(report), str(report)


def test_a_write_into_a_weight_needs_no_new_recording(quick_replay_device):
    *models, report = twins("Llama", quick_replay_device)
    assert_generates_as_stock(*models, at_step(5, lambda model: _mlp(model).up_proj.weight.mul_(2)))
    assert replays(report) == 8


@pytest.mark.parametrize("what", ["hook", "method", "global", "function of torch's", "attention"])
def test_a_processor_adds_code(quick_replay_device, what):
    *models, report = twins("Llama", quick_replay_device)
    home, attention = sys.modules[type(models[0]).__module__], transformers.AttentionInterface
    sdpa = attention()["sdpa"]
    changes = {
        "hook": lambda model: _mlp(model).register_forward_hook(lambda module, args, y: y * 2),
        "method": lambda model: mock.patch.object(home.LlamaMLP, "forward", lambda self, x: x),
        "global": lambda model: mock.patch.object(home, "rotate_half", lambda x: x),
        "function of torch's": lambda model: mock.patch.object(nn.functional, "silu", lambda x, **_: x),
        "attention": lambda model: mock.patch.dict(
            attention._global_mapping, sdpa=lambda module, q, *args, **kwargs: sdpa(module, -q, *args, **kwargs)
        ),
    }
    with contextlib.ExitStack() as stack:

        def settings_of(model):
            stack.close()
            return at_step(5, lambda model: stack.enter_context(changes[what](model)))(model)

        assert_generates_as_stock(*models, settings_of)
    assert replays(report) == 3, str(report)


@contextlib.contextmanager
def _flag(holder, name):
    before = getattr(holder, name)
    setattr(holder, name, not before)
    try:
        yield
    finally:
        setattr(holder, name, before)


FLAGS = {
    "cuDNN's TF32": lambda: _flag(torch.backends.cudnn, "allow_tf32"),
    "cuDNN": lambda: _flag(torch.backends.cudnn, "enabled"),
    "deterministic cuDNN": lambda: _flag(torch.backends.cudnn, "deterministic"),
    "cuBLAS's TF32": lambda: _flag(torch.backends.cuda.matmul, "allow_tf32"),
    "SDPA's kernels": lambda: sdpa_kernel(SDPBackend.MATH),
    "SDPA's priorities": lambda: sdpa_kernel(
        [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION],
        set_priority=True,
    ),
}


@pytest.mark.parametrize("name", FLAGS)
def test_a_processor_changes_a_flag(quick_replay_device, name):
    replayed, _, report = twins("Llama", quick_replay_device)
    with contextlib.ExitStack() as stack:
        generate(replayed, **at_step(4, lambda _: stack.enter_context(FLAGS[name]()))(replayed))
    assert replays(report) == 7 and "changed during the call" in str(report)


def test_a_processor_changes_the_cache(quick_replay_device):
    *models, report = twins("Llama", quick_replay_device)

    def settings_of(model):
        def change(_):
            cache.layers[0].values = cache.layers[0].values.flip(2)
            cache.layers[1].keys.mul_(2)

        def crop(_):
            cache.crop(-2)

        cache = transformers.DynamicCache()
        processors = [*at_step(4, change)(model)["logits_processor"], *at_step(7, crop)(model)["logits_processor"]]
        return {"past_key_values": cache, "logits_processor": processors}

    assert_generates_as_stock(*models, settings_of, tokens=14, given=prompt(quick_replay_device, 1))
    assert replays(report) >= 5, str(report)  # where generate passes a mask, the cropped cache no longer fits it


@pytest.mark.parametrize("argument", ["number", "shape"])
def test_an_argument_that_follows_the_length(quick_replay_device, as_a_library, argument):
    class Scaled(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            length = input_ids.shape[1] if argument == "number" else torch.ones_like(input_ids[0])
            return super().prepare_inputs_for_generation(input_ids, **kwargs) | {"length": length}

        def forward(self, length=None, attention_mask=None, position_ids=None, **kwargs):
            output = super().forward(attention_mask=attention_mask, position_ids=position_ids, **kwargs)
            output.logits *= (length if argument == "number" else len(length)) ** -0.5
            return output

    models = twins_of(sharpened(Scaled(copy.deepcopy(small_model("Llama").config)), quick_replay_device))
    assert_refused(models, "kept changing")


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_capture_that_fails_leaves_the_next_call_as_it_was(replay_device, monkeypatch, error):
    replayed, stock, report = twins("Qwen3", replay_device)
    note_traced_code = step.DecodingStep.note_traced_code

    def fail_in_a_capture(self, traced):
        if not self.is_rehearsal:
            raise error("halfway")
        note_traced_code(self, traced)

    with monkeypatch.context() as changes:
        changes.setattr(step, "KNOWN_HOMES", (*step.KNOWN_HOMES, __name__))
        changes.setattr(step.DecodingStep, "note_traced_code", fail_in_a_capture)
        with pytest.raises(error) if error is KeyboardInterrupt else contextlib.nullcontext():
            assert_generates_as_stock(replayed, stock)
    assert replays(report) == 0 and "forward" not in vars(replayed) and step.running.step is None
    assert torch.randn(2, device=replay_device).isfinite().all()
    fused_before = report.log.calls_by_class["Qwen3DecoderLayer"].fused
    assert_generates_as_stock(replayed, stock)
    assert replays(report) == 8 and report.log.calls_by_class["Qwen3DecoderLayer"].fused == fused_before + 4
