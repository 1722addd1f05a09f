"""Replayed steps disturb nothing on a real GPU: no other tensor, thread or capture, and little memory."""

import concurrent.futures
import gc
import threading

import pytest
import torch

from cupy_rmsnorm.torch._decode import step

from ...support.backends import CAPTURE_MODE
from ...support.decoding import (
    assert_generates_as_stock,
    assert_same,
    at_step,
    generate,
    needs_replaying,
    prompt,
    replays,
    twins,
)

pytestmark = [needs_replaying, pytest.mark.gpu]
BF16, MIB = torch.bfloat16, 1 << 20
# At these widths cuBLAS splits a product's sum, and so writes into its workspace.
SPLIT_K = {"hidden_size": 1024, "intermediate_size": 8192, "head_dim": 64, "initializer_range": 0.005}


def zeros_in_free_memory():
    """They take whatever torch's allocator has just got back, in blocks of a workspace's size and in small ones."""
    return [torch.zeros(megabytes * MIB // 4, device="cuda") for megabytes in [32] * 12 + [1] * 64]


def during_the_capture(monkeypatch, action):
    """Has `action` run once, in the middle of the next capture."""
    actions, original = [action], step.DecodingStep.note_traced_code

    def note_traced_code(self, traced):
        if actions and not self.is_rehearsal:
            with self.unwatched():
                actions.pop()()
        original(self, traced)

    monkeypatch.setattr(step, "KNOWN_HOMES", (*step.KNOWN_HOMES, __name__))
    monkeypatch.setattr(step.DecodingStep, "note_traced_code", note_traced_code)


def on_another_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function)


@pytest.mark.parametrize("when", ["between calls", "between tokens", "during the capture"])
def test_freeing_cublas_workspaces_lets_no_tensor_be_overwritten(monkeypatch, when):
    replayed, stock, report = twins("Llama", "cuda", BF16, **SPLIT_K)
    mine, given = [], prompt("cuda", 16)

    def free_and_allocate(_=None):
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        mine.extend(zeros_in_free_memory())

    assert_generates_as_stock(replayed, stock, most=0.05, given=given)
    if when == "between calls":
        free_and_allocate()
    elif when == "during the capture":
        during_the_capture(monkeypatch, lambda: on_another_thread(free_and_allocate).result())
    for _ in range(2):
        settings = at_step(4, free_and_allocate)(replayed) if when == "between tokens" else {}
        assert_same(generate(replayed, given=given, **settings), generate(stock, given=given), 0.05)
    assert mine and not any(each.any() for each in mine)
    assert replays(report) == 24, str(report)


def test_calls_at_once_on_streams_that_are_32_apart_have_the_bits_of_a_call_alone():
    """Torch's streams repeat after 32, and two graphs that shared a workspace would spoil each other's sums."""
    models = [twins("Llama", "cuda", BF16, **SPLIT_K) for _ in range(2)]
    given, streams = prompt("cuda", 16), [torch.cuda.Stream() for _ in range(35)]
    wanted = [torch.stack(generate(model, 40, given).logits) for model, _, _ in models]
    torch.cuda.synchronize()

    def request(number):
        with torch.cuda.stream(streams[(0, 32, 1, 34)[number]]):
            found = [torch.stack(generate(models[number % 2][0], 40, given).logits) for _ in range(4)]
            return all(torch.equal(each, wanted[number % 2]) for each in found)

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert all(threads.map(request, range(4)))
    assert all(report.share_replayed > 0.9 for _, _, report in models), str(models[0][2])


def test_another_thread_draws_during_a_capture(monkeypatch):
    replayed, stock, report = twins("Llama", "cuda")
    draws = []
    draw = lambda: torch.randn(8, device="cuda").std().item()  # noqa: E731
    during_the_capture(monkeypatch, lambda: draws.append(on_another_thread(draw)))
    assert_generates_as_stock(replayed, stock)
    assert draws[0].result() > 0 and replays(report) == 8


@pytest.mark.parametrize("cause", ["another thread synchronises", "memory runs out"])
def test_a_failed_capture_leaves_the_process_usable(monkeypatch, cause):
    replayed, stock, report = twins("Qwen3", "cuda")
    if cause == "memory runs out":
        during_the_capture(monkeypatch, lambda: torch.empty(1 << 40, device="cuda"))
    else:
        during_the_capture(monkeypatch, lambda: on_another_thread(torch.cuda.synchronize))
    assert_generates_as_stock(replayed, stock)
    assert replays(report) == 0 and "could not be captured" in str(report), str(report)
    assert torch.randn(8, device="cuda").std() > 0
    assert_generates_as_stock(replayed, stock)
    assert replays(report) == 8 and "its graph raised" not in str(report)


def reserved_bytes():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def test_memory_follows_the_tokens_and_goes_back():
    replayed, stock, report = twins("Llama", "cuda", BF16, vocab_size=300_000, head_dim=128, num_key_value_heads=4)
    stop = {"stopping_criteria": [lambda tokens, _: torch.full_like(tokens[:, 0], tokens.shape[1] % 8 == 7).bool()]}
    settings = {"tokens": 1_000_000, "output_logits": False, **stop}
    peaks = []
    for model in (stock, replayed):
        before = reserved_bytes()
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        for length in range(8, 8 * 34, 8):
            generate(model, given=prompt("cuda", 64 if length % 64 == 0 else 2, length), **settings)
        peaks.append(torch.cuda.max_memory_allocated() - start)
    assert report.share_replayed > 0.8, str(report)
    assert peaks[1] < peaks[0] + 200 * MIB
    assert reserved_bytes() - before <= 64 * MIB


def test_a_new_thread_for_each_request_takes_no_more_memory():
    replayed, _, report = twins("Llama", "cuda", BF16)
    sizes = []
    for _ in range(6):
        (thread := threading.Thread(target=generate, args=(replayed,))).start()
        thread.join()
        sizes.append(reserved_bytes())
    assert replays(report) == 48 and sizes[-1] <= sizes[2]


def test_a_model_that_is_collected_during_the_users_own_capture():
    models = list(twins("Llama", "cuda"))
    generate(models[0])
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=CAPTURE_MODE):
        models.clear()
        gc.collect()
        y = x * 2
    graph.replay()
    assert y.tolist() == [2] * 4


@pytest.mark.parametrize("heads", [(16, 8, 128), (4, 1, 256), (4, 4, 64), (6, 2, 80)], ids=str)
@pytest.mark.parametrize(("batch", "length"), [(1, 3000), (3, 1500), (16, 100)])
def test_attention_over_long_rows_that_are_split(heads, batch, length):
    config = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    replayed, stock, report = twins("Mistral", "cuda", torch.float16, **config, hidden_size=96, sliding_window=1024)
    given = prompt("cuda", batch, length, padding=length - 20)
    assert_generates_as_stock(replayed, stock, most=0.01, given=given)
    assert replays(report) == 8, str(report)


def test_the_static_cache_still_compiles():
    replayed, stock, report = twins("Llama", "cuda")
    generate(replayed)
    found = generate(replayed, cache_implementation="static").logits
    assert_same(found, generate(stock).logits)
    assert_generates_as_stock(replayed, stock)
    assert replays(report) == 16 and "StaticCache" in str(report)
