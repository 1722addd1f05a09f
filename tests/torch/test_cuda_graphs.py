"""patch(cuda_graphs=True): a replayed call has the bits of fuse="always". On the emulator a stand-in replays."""

import concurrent.futures
import contextlib
import copy
import gc
import io
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cupy_rmsnorm.torch as ours
from cupy_rmsnorm.torch._patch.capture import replay

from ..backends import CAPTURE_MODE
from .fusing import BF16, Model, inputs, needs_fusing, uneven, whole
from .models import small_model

pytestmark = needs_fusing
gpu, thorough = pytest.mark.gpu, pytest.mark.thorough


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def twins_of(model):
    """One that replays, one that only fuses, and the first's report."""
    replayed = copy.deepcopy(model)
    ours.patch(model, fuse="always")
    return replayed, model, ours.patch(replayed, fuse="always", cuda_graphs=True)


def twins(body, device, dtype=BF16):
    return twins_of(uneven(Model(body, 2), device, dtype))


def replays(report):
    return sum(record.replayed for record in report.ledger.records.values())


def drawn(model, batch=3, length=6):
    return [
        torch.randn_like(each[:batch] if number == 0 else each) for number, each in enumerate(inputs(model, length))
    ]


def assert_same_bits(replayed, fused, calls=4, **sizes):
    """They are compared only after the last call, so that a result which a later replay overwrites shows."""
    results = []
    for _ in range(calls):
        given, seed = drawn(fused, **sizes), torch.seed()
        for model in (replayed, fused):
            torch.manual_seed(seed)
            results.append(model(*given))
    assert all(map(torch.equal, results[::2], results[1::2]))


@pytest.fixture
def recordings(monkeypatch):
    """Weak references to all that have been made."""
    made, make = [], replay.Recording
    monkeypatch.setattr(replay, "Recording", lambda *given: made.append(weakref.ref(new := make(*given))) or new)
    return made


def test_a_block_with_nothing_that_grows_is_one_graph_once_its_shape_repeats(replay_device, recordings):
    replayed, fused, report = twins(whole, replay_device)
    for length in (3, 4, 5, 7):
        assert_same_bits(replayed, fused, 1, length=length)
    assert not recordings and "were new" in str(report)
    for batch in (3, 2, 3):
        assert_same_bits(replayed, fused, batch=batch)
    assert len(recordings) == 4 and replays(report) == 20 and "replayed: one CUDA graph for each block." in str(report)


def test_without_always_a_small_call_is_not_even_traced_until_it_repeats(replay_device, graphs):
    model = uneven(Model(whole, 2), replay_device)
    report = ours.patch(model, cuda_graphs=True)
    for length in (3, 4, 5):
        model(*drawn(model, length=length))
    assert not graphs
    for _ in range(5):
        model(*drawn(model))
    assert len(graphs) == 1 and replays(report) >= 4


def in_between(step):
    return lambda m, x, cos, sin: whole(m, step(m, whole(m, x, cos, sin)), cos, sin)


_seen = []


@torch.library.custom_op("tests::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    _seen.append(x)
    return x + len(_seen) // 1000


noted.register_fake(torch.empty_like)


def counted(m, x):
    m.count += 1
    return x * m.count


def in_float32(m, x):
    with torch.autocast(x.device.type, enabled=False):
        return x.float().sin().to(x.dtype)


def written_across(m, x):
    x = x.clone()
    x[:, 1:].mul_(F.dropout(x[:, :1], 0.5))
    return x


STEPS = {
    "random": (lambda m, x: F.dropout(x, 0.3), "draws random numbers (dropout)"),
    "a buffer": (counted, "another tensor that changes"),
    "an operator": (lambda m, x: noted(x), "cannot be captured (tests::noted)"),
    "a mode": (in_float32, "2 CUDA graphs"),
    "a write": (written_across, "is written in place"),
    "a wait": (lambda m, x: x * torch.linalg.cholesky(x[0, :1, :1].float().abs() + 1).to(x.dtype), "CUDA graph"),
    "a constant": (lambda m, x: x * torch.tensor([2.0], device=x.device, dtype=x.dtype), "CUDA graph"),
}


@pytest.mark.parametrize("name", STEPS)
def test_what_cannot_be_replayed_runs_eagerly_in_between(replay_device, name):
    step, words = STEPS[name]
    model = Model(in_between(step), 1)
    model.layers[0].register_buffer("count", torch.zeros(()))
    replayed, fused, report = twins_of(uneven(model, replay_device))
    _seen.clear()
    assert_same_bits(replayed, fused, 5)
    assert replays(report) == 3 and words in str(report), str(report)
    assert all(map(torch.equal, _seen[::2], _seen[1::2]))
    assert name != "a wait" or replay_device == "cpu" or "waits for the device" in str(report)


def test_keys_that_are_passed_as_plain_tensors(replay_device):
    def body(m, x, past, _):
        keys = torch.cat([past, m.a(m.norm(x + m.b(x))) * 2], 1)
        mixed = F.scaled_dot_product_attention(x, keys, keys)
        return m.b(m.norm(x + m.a(mixed))), keys

    *models, report = twins(body, replay_device)
    x = drawn(models[0], length=1)[0]
    found = [[(x, x.repeat(1, 2, 1))] for _ in models]
    for model, steps in zip(models, found, strict=True):
        for _ in range(6):
            steps.append(model.layers[0](*steps[-1], None))
    assert all(torch.equal(a, b) for step in zip(*found, strict=True) for a, b in zip(*step, strict=True))
    assert replays(report) == 4


def test_weights_that_change_move_or_are_replaced(replay_device):
    *models, report = twins(whole, replay_device)
    kept = []

    def move(layer):
        kept.append(layer.a.weight.data)
        layer.a.weight.data = layer.a.weight.data.flip(0)

    def replace(layer):
        kept.append(layer.norm.weight)
        layer.norm.weight = nn.Parameter(layer.norm.weight * 2)

    for change in (lambda layer: layer, lambda layer: layer.b.weight.mul_(2), move, replace):
        before = replays(report)
        for model in models:
            change(model.layers[0])
        assert_same_bits(*models)
        assert replays(report) >= before + 5


def test_weights_that_keep_moving_are_not_recorded_without_end(replay_device, recordings):
    *models, report = twins_of(uneven(Model(whole, 1), replay_device))
    kept = []
    for _ in range(30):
        kept.append(weight := models[0].layers[0].a.weight.data)
        models[0].layers[0].a.weight.data = weight.clone()
        assert_same_bits(*models, 2)
    assert len(recordings) == replay.MOST_RECORDINGS and "change too often" in str(report)


def test_their_number_is_limited_and_unpatching_frees_them(replay_device, recordings):
    *models, _ = twins_of(uneven(Model(whole, 1), replay_device))
    for length in range(2, 12):
        assert_same_bits(*models, 8, length=length)
    assert len(recordings) == 10 and sum(each() is not None for each in recordings) == replay.MOST_RECORDINGS
    twin = torch.load(_saved(copy.deepcopy(models[0])), weights_only=False)
    ours.unpatch(models[0])
    assert all(each() is None for each in recordings)
    assert_same_bits(twin, models[1])
    assert len(recordings) == 11
    del twin
    gc.collect()
    assert recordings[-1]() is None


def _saved(model):
    torch.save(model, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def test_autocast_inference_mode_and_training_in_one_loop(replay_device):
    *models, report = twins(whole, replay_device, torch.float32)
    for mode in (torch.autocast(replay_device, BF16), torch.inference_mode(), contextlib.nullcontext()) * 2:
        before = replays(report)
        with mode:
            assert_same_bits(*models)
        assert replays(report) >= before + 4
        given = drawn(models[0])
        for model in models:
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(model(*given).square().mean(), model.layers[1].a.weight)
            model.layers[1].a.weight.sub_(gradient)
    assert "needed a gradient" in str(report)


def test_an_argument_that_needs_a_gradient_in_a_frozen_block(replay_device):
    *models, report = twins(lambda m, x, scale, _: m.b(m.a(m.norm(x) * (1 + scale))), replay_device)
    x = drawn(models[0])[0]
    with torch.enable_grad():
        for _ in range(4):
            scale = torch.randn_like(x).requires_grad_()
            found, wanted = (
                torch.autograd.grad(m.requires_grad_(False).layers[0](x, scale, 0).sum(), scale) for m in models
            )
            assert torch.equal(*found, *wanted)
    assert not replays(report)


def test_an_exception_in_the_middle_of_a_call(replay_device):
    *models, report = twins(in_between(lambda m, x: x * torch.linalg.cholesky(m.pivot).to(x.dtype)), replay_device)
    for sign in (1, -1, 1):
        for layer in (*models[0].layers, *models[1].layers):
            layer.pivot = torch.full((1, 1), 4.0 * sign, device=replay_device)
        with pytest.raises(torch.linalg.LinAlgError) if sign < 0 else contextlib.nullcontext():
            assert_same_bits(*models)
    assert replays(report) >= 12


def test_two_models_on_other_streams_and_threads(replay_device):
    pairs = [twins(whole, replay_device) for _ in range(2)]

    given = [drawn(pairs[0][1]) for _ in range(12)]

    @torch.no_grad()
    def work(number):
        replayed, fused, _ = pairs[number % 2]
        stream = torch.cuda.Stream() if replay_device == "cuda" and number > 1 else None
        if stream:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            found = [replayed(*each) for each in given]
            return all(torch.equal(y, fused(*each)) for y, each in zip(found, given, strict=True))

    assert work(0) and work(1)
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        assert all(threads.map(work, (0, 0, 1, 2, 3, 4)))
    assert all(replays(report) > 40 for *_, report in pairs)


def test_nothing_is_recorded_while_threads_sample(replay_device, recordings):
    """A draw on one thread would raise an error while another records."""
    replayed, fused, report = twins(whole, replay_device)
    assert_same_bits(replayed, fused, batch=1)
    before, step = len(recordings), threading.Barrier(3)

    @torch.no_grad()
    def work(batch):
        for _ in range(8):
            step.wait(60)
            given = drawn(fused, batch)
            assert torch.equal(replayed(*given), fused(*given))

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        list(threads.map(work, (1, 2, 3)))
    assert len(recordings) == before > 0 and "several threads were running" in str(report)


@gpu
def test_inside_the_users_own_capture_and_compilation():
    replayed, fused, report = twins(whole, "cuda")
    assert_same_bits(replayed, fused)
    given, graph = drawn(fused), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=CAPTURE_MODE):
        y = replayed(*given)
    given[0].normal_()
    graph.replay()
    assert torch.equal(y, fused(*given)) and "of your own" in str(report)
    before = replays(report)
    torch.testing.assert_close(
        torch.compile(replayed, backend="aot_eager", fullgraph=True)(*given), y, rtol=0.05, atol=0.05
    )
    assert replays(report) == before
    assert_same_bits(replayed, fused)


SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
GENERATING = {
    "dynamic": ("Qwen3", {}, {}),
    "beams": ("Llama", {}, {"num_beams": 2}),
    "sliding": ("Gemma3", SLIDING, {}),
    "static": ("Llama", {}, {"cache_implementation": "static", "disable_compile": True}),
    "encoder and decoder": ("T5", {}, {}),
    "LoRA": ("Llama", {}, {}),
    "experts": ("Qwen3Moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, {}),
}


@pytest.mark.parametrize(
    "name", [name if name == "dynamic" else pytest.param(name, marks=thorough) for name in GENERATING]
)
def test_generate(replay_device, name):
    from .test_fuse_caches import assert_same_state

    family, config, settings = GENERATING[name]
    model = uneven(small_model(family, **config), replay_device).eval()
    if name == "LoRA":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).eval()
    *models, report = twins_of(model)
    settings = settings | {
        "max_new_tokens": 9,
        "min_new_tokens": 9,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    tokens = torch.arange(8, device=replay_device).view(2, 4) * 7 % 90 + 3
    mask = torch.ones_like(tokens).index_fill(1, tokens[0, :1] * 0, 0) if name == "beams" else None
    for step in ("as it is", "merge_adapter", "unmerge_adapter") if name == "LoRA" else ("as it is",):
        for each in models:
            getattr(each, step, lambda: None)()
        before = replays(report)
        found, wanted = (each.generate(tokens, attention_mask=mask, do_sample=False, **settings) for each in models)
        assert all(map(torch.equal, found.logits, wanted.logits))
        assert_same_state(dict(found), dict(wanted))
        assert replays(report) >= before + 6, str(report)
    assert name != "dynamic" or "2 CUDA graphs for each block, and eagerly what touches the cache" in str(report)
