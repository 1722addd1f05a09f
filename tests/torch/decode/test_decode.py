"""patch(cuda_graphs=True): a `generate` whose steps are replayed means what stock's means."""

import concurrent.futures
import copy
import io
import threading

import pytest
import torch

import cupy_rmsnorm.torch as ours
from bench.sections import census, replay_census
from cupy_rmsnorm.torch._decode import internals, step

from ...support import cpu_graphs
from ...support.decoding import (
    LINEAR,
    SLIDING,
    assert_generates_as_stock,
    assert_same,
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
thorough = pytest.mark.thorough
BF16 = torch.bfloat16
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS |= {"experts_implementation": "batched_mm"}  # in float32, grouped_mm reads its offsets on the host
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 24}
LATENT |= {"head_dim": 8, "num_key_value_heads": 4, "first_k_dense_replace": 2}
FAMILIES = {
    "full": ("Qwen3", {}),
    "sliding": ("Gemma3", SLIDING),
    "latent": ("DeepseekV3", LATENT),
    "linear": ("Qwen3Next", LINEAR),
    "experts": ("Qwen3Moe", EXPERTS),
    "T5": ("T5", {}),
}


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr("cupy_rmsnorm.torch._decode.room._MOST_SPARE", 6)


@pytest.fixture
def flash_calls(monkeypatch, replay_device):
    calls, original = [], internals.flash_attention
    monkeypatch.setattr(internals, "flash_attention", lambda *given: calls.append(None) or original(*given))
    monkeypatch.setattr(step, "KNOWN_HOMES", (*step.KNOWN_HOMES, __name__))
    return calls


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}, {"do_sample": True}], ids=["greedy", "beams", "sampling"])
def test_each_kind_of_model_and_loop_while_the_cache_grows(quick_replay_device, little_room, name, settings):
    family, config = FAMILIES[name]
    replayed, stock, report = twins(family, quick_replay_device, **config)
    assert_generates_as_stock(replayed, stock, tokens=19, **settings)
    assert replays(report) == 15, str(report)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(torch.float16, marks=thorough)], ids=str)
@pytest.mark.parametrize(
    "name",
    [name if name == "sliding" else pytest.param(name, marks=thorough) for name in FAMILIES if name != "experts"],
)
def test_with_fused_blocks(replay_device, little_room, flash_calls, name, dtype):
    family, config = FAMILIES[name]
    replayed, stock, report = twins(family, replay_device, dtype, **config)
    for batch in (2, 3):
        assert_generates_as_stock(replayed, stock, most=0.05, tokens=13, given=prompt(replay_device, batch))
    assert replays(report) == 20 and report.share_fused > 0.6, str(report)
    assert flash_calls or name not in ("full", "sliding")


@pytest.mark.parametrize("mask", [[0, 0, 1, 1, 1], [1, 0, 0, 1, 1], [1, 1, 1, 0, 0]], ids=["front", "middle", "end"])
def test_only_padding_in_front_lets_attention_skip_the_mask(replay_device, flash_calls, mask):
    replayed, stock, report = twins("Llama", replay_device, BF16)
    given = prompt(replay_device)
    given["attention_mask"][0] = torch.tensor(mask)
    assert_generates_as_stock(replayed, stock, most=0.03, given=given)
    assert replays(report) == 8 and bool(flash_calls) == (mask[0] == 0)


@thorough
def test_a_subclass_that_hides_tokens_as_it_goes(replay_device):
    class Forgetful(transformers.LlamaForCausalLM):
        def _update_model_kwargs_for_generation(self, *args, **kwargs):
            updated = super()._update_model_kwargs_for_generation(*args, **kwargs)
            updated["attention_mask"][:, 5:-4] = 0
            return updated

    replayed, stock, report = twins_of(sharpened(Forgetful(small_model("Llama").config), replay_device, BF16))
    assert_generates_as_stock(replayed, stock, most=0.03, tokens=16)
    assert replays(report) == 14


def _bart():
    sizes = {"d_model": 64, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "encoder_layers": 1, "decoder_layers": 2}
    config = transformers.BartConfig(vocab_size=96, **sizes, forced_eos_token_id=None)
    return transformers.BartForConditionalGeneration(config), lambda device: prompt(device)


def _whisper():
    sizes = {"d_model": 48, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "encoder_layers": 1, "decoder_layers": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=96, **sizes, **tokens, num_mel_bins=8, max_source_positions=10, begin_suppress_tokens=None
    )
    features = torch.randn(2, 8, 20)
    return transformers.WhisperForConditionalGeneration(config), lambda device: {"input_features": features.to(device)}


def _llava():
    vision = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=small_model("Llama").config, image_token_id=95, image_seq_length=4
    )
    tokens, pixels = torch.tensor([[5, 95, 95, 95, 95, 7]]), torch.randn(1, 3, 8, 8)
    model = transformers.LlavaForConditionalGeneration(config)
    return model, lambda device: {"input_ids": tokens.to(device), "pixel_values": pixels.to(device)}


def _qwen_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(
        text_config=text | {"rope_parameters": rope}, vision_config=vision, image_token_id=95, vision_start_token_id=94
    )
    tokens = torch.tensor([[5, 94, 95, 95, 95, 95, 7]])
    given = {"input_ids": tokens, "mm_token_type_ids": (tokens == 95).long()}
    given |= {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    model = transformers.Qwen2VLForConditionalGeneration(config)
    return model, lambda device: {name: each.to(device) for name, each in given.items()}


@pytest.mark.parametrize("build", [_bart, _whisper, _llava, _qwen_vl])
def test_models_with_an_encoder(quick_replay_device, build):
    model, given_on = build()
    replayed, stock, report = twins_of(sharpened(model, quick_replay_device))
    assert_generates_as_stock(replayed, stock, given=given_on(quick_replay_device))
    assert replays(report) == 8, str(report)


@pytest.mark.parametrize("patches_first", [True, False])
def test_a_lora_that_is_switched_between_calls_and_during_one(quick_replay_device, patches_first):
    peft = pytest.importorskip("peft")
    models = [sharpened(small_model("Llama"), quick_replay_device)]
    models.insert(0, copy.deepcopy(models[0]))
    report = ours.patch(models[0], cuda_graphs=True) if patches_first else None
    for number, model in enumerate(models):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        models[number] = peft.get_peft_model(model, config).eval()
    report = report or ours.patch(models[0], cuda_graphs=True)
    assert_generates_as_stock(*models)
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_generates_as_stock(*models)
    assert replays(report) == 16, str(report)
    assert_generates_as_stock(*models, at_step(4, lambda model: model.base_model.disable_adapter_layers()))
    assert replays(report) == 23, str(report)


@pytest.mark.parametrize("name", ["full", "sliding", "linear"])
def test_the_callers_cache_serves_a_second_turn_and_nothing_returned_is_overwritten(quick_replay_device, name):
    family, config = FAMILIES[name]
    *models, report = twins(family, quick_replay_device, **config)
    results = []
    for model in models:
        cache = transformers.DynamicCache(config=model.config)
        first = generate(model, given=prompt(model.device, 1), past_key_values=cache, output_hidden_states=True)
        keys = cache.layers[-1].keys
        assert keys.untyped_storage().nbytes() == keys.nbytes
        tokens = torch.cat([first.sequences, first.sequences[:, :3]], 1)
        second = generate(model, given={"input_ids": tokens}, past_key_values=cache)
        assert second.past_key_values is cache
        results.append([first, keys, second])
    assert_same(*results)
    assert replays(report) == 16, str(report)


def test_a_streamer_a_criterion_and_a_processor_that_reads_the_cache(quick_replay_device):
    class Streamer(list):
        put, end = list.append, list.reverse

    *models, report = twins("Llama", quick_replay_device)
    seen = []

    def settings_of(model):
        cache, streamer, keys = transformers.DynamicCache(), Streamer(), []
        seen.append([streamer, keys])
        return {
            "past_key_values": cache,
            "streamer": streamer,
            "logits_processor": [lambda tokens, scores: keys.append(cache.layers[1].keys) or scores],
            "stopping_criteria": [lambda tokens, scores: torch.full_like(tokens[:, 0], tokens.shape[1] == 12).bool()],
        }

    assert_generates_as_stock(*models, settings_of, tokens=500)
    assert_same(*seen)
    assert replays(report) == 5


OTHER_CALLS = {
    "static": ({"cache_implementation": "static", "disable_compile": True}, "StaticCache"),
    "no cache": ({"use_cache": False}, "without a cache"),
    "prompt lookup": ({"prompt_lookup_num_tokens": 2}, "assisted generation"),
    "short": ({"tokens": 4}, "too few tokens"),
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_calls_that_are_not_replayed_keep_working_and_the_report_says_why(quick_replay_device, name):
    settings, words = OTHER_CALLS[name]
    replayed, stock, report = twins("Llama", quick_replay_device)
    assert_generates_as_stock(replayed, stock, **settings | {"given": prompt(quick_replay_device, 1)})
    assert report.share_replayed == 0 and words in str(report), str(report)


def test_an_assistants_own_steps_are_replayed(quick_replay_device):
    main = sharpened(small_model("Llama"), quick_replay_device)
    replayed, stock, report = twins("Llama", quick_replay_device)
    for assistant in (replayed, stock):
        assistant.generation_config.update(num_assistant_tokens=8, assistant_confidence_threshold=0.0)
    given = prompt(quick_replay_device, 1) | {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    assert_same(*(main.generate(**given, assistant_model=each) for each in (replayed, stock)))
    assert replays(report) > 0, str(report)


@pytest.mark.parametrize("settings", [{"guidance_scale": 2.0}, {"prefill_chunk_size": 2}], ids=str)
def test_other_calls_of_the_model_inside_the_loop(quick_replay_device, settings):
    replayed, stock, report = twins("Llama", quick_replay_device)
    assert_generates_as_stock(replayed, stock, given=prompt(quick_replay_device, 1), do_sample=True, **settings)
    assert replays(report) >= 8, str(report)


def test_autocast_and_inference_mode_in_any_order(quick_replay_device):
    replayed, stock, report = twins("Qwen3Next", quick_replay_device, **LINEAR)
    for mode in (torch.inference_mode(), torch.no_grad(), torch.autocast(quick_replay_device, BF16)):
        with mode:
            assert_generates_as_stock(replayed, stock, most=0.05)
        assert torch.randn(2, device=quick_replay_device).isfinite().all()
    assert replays(report) == 24, str(report)


def test_requests_on_new_threads_at_once(quick_replay_device):
    replayed, stock, report = twins("Llama", quick_replay_device)
    prompts = [prompt(quick_replay_device, 2, length) for length in range(4, 10)]
    wanted, together = [generate(stock, given=each) for each in prompts], threading.Barrier(3)
    generate(replayed)

    def request(given):
        return generate(replayed, given=given, **at_step(1, lambda _: together.wait(60))(replayed))

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        assert_same(list(threads.map(request, prompts)), wanted)
    # What another thread does can look like a change, which costs a step.
    assert replays(report) >= 7 * 7 and "forward" not in vars(replayed), str(report)


def test_copies_and_pickles_replay_and_an_unpatched_model_does_not(quick_replay_device):
    replayed, stock, report = twins("Llama", quick_replay_device)
    copies = []
    generate(replayed, **at_step(4, lambda model: copies.append(copy.deepcopy(model)))(replayed))
    torch.save(replayed, file := io.BytesIO())
    copies.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    ours.unpatch(replayed)
    assert not [name for module in replayed.modules() for name in vars(module) if "cupy" in name or name == "forward"]
    replayed.lm_head.weight.data.zero_()
    generate(replayed)
    assert replays(report) == 8
    for each in copies:
        assert_generates_as_stock(each, stock)
        assert each._cupy_rmsnorm_fusion.log.steps[""] == 8


@thorough
@pytest.mark.parametrize("quarter", range(4))
def test_no_family_goes_wrong_and_most_are_replayed(quarter):
    families = list(census.families())[quarter::4]
    with cpu_graphs.installed():
        rows = {family: replay_census.examine(family, "cpu", torch.float32) for family in families}
    built = {family: row for family, row in rows.items() if "skipped" not in row}
    assert not [family for family, row in built.items() if not row["is_right"]]
    assert sum(row["is_replayed"] for row in built.values()) >= 0.65 * len(built) > 15


def test_the_report(quick_replay_device):
    replayed, _, report = twins("Llama", quick_replay_device)
    assert report.share_replayed == 0 and "none has run" in str(report)
    for _ in range(2):
        generate(replayed, 11)
    heading, reason, *_ = str(report).splitlines()
    assert report.share_replayed == 0.9 and heading.endswith("90% of 20 decoding steps were replayed.")
    assert reason.startswith("  2 steps were not: each call of generate runs its first step before it records")


def test_a_model_on_the_cpu():
    replayed, stock, report = twins("Llama", "cpu")
    assert_generates_as_stock(replayed, stock)
    assert "9 steps were not: the model is on cpu" in str(report)
