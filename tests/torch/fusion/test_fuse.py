"""patch(fuse=True): results and gradients are stock's, and the report says which fusions happened."""

import copy
import io
import logging
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close as close
from torch.utils.checkpoint import checkpoint

import cupy_rmsnorm.torch as ours

from ...support.fusing import (
    ADD,
    AFTER,
    BF16,
    FORK,
    GATED_ADD,
    GRAPHS_WITH_A_CACHE,
    LAST_GATED_ADD,
    MODULATION,
    ROTATION,
    SWIGLU,
    WHOLE,
    assert_as_stock,
    assert_same_gradients,
    fusions,
    heads,
    needs_fusing,
    pair,
    results,
    run,
    turned,
    uneven,
    whole,
)
from ...support.models import built

pytestmark = needs_fusing

EXPECTED = {
    "Llama": {"a rotation that follows no norm": 1, SWIGLU: 1, FORK: 1, ADD: 1},
    "Qwen3": {ROTATION: 2, SWIGLU: 1, FORK: 1, ADD: 1},
    "Gemma3": {ROTATION: 2, "a gated activation, gelu": 1, FORK: 2, AFTER: 2},
    "Olmo2": {ROTATION: 2, SWIGLU: 1, AFTER: 2},
    "Qwen3Next": {ROTATION: 2, "a gated activation, sigmoid": 1, SWIGLU: 1, FORK: 1, ADD: 1},
    "Flux": {ROTATION: 6, MODULATION: 5, GATED_ADD: 2, FORK: 3, LAST_GATED_ADD: 2},
    "Wan": {ROTATION: 2, MODULATION: 2, GATED_ADD: 1, ADD: 1, FORK: 1, "casts": 1, LAST_GATED_ADD: 1},
    "QwenImage": {ROTATION: 4, MODULATION: 4, GATED_ADD: 2, FORK: 2, LAST_GATED_ADD: 1},
    "ViT": {GATED_ADD: 1, FORK: 1, LAST_GATED_ADD: 1},
}
QUICK = ("Qwen3", "Gemma3", "Flux")  # Llama and a ViT also run in the tests of caches and of stochastic depth


@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.thorough) for name in EXPECTED]
)
# Torch 2.11 reuses a cuDNN backward for a gradient with other strides, which corrupts stock Flux's gradients too.
@sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
def test_models(kernel_device, family):
    stock, run = built(family)
    fused = copy.deepcopy(uneven(stock, kernel_device))
    report = ours.patch(fused, fuse="always")
    # The second length makes the sizes symbols, which Flux's concatenation adds up.
    for length in (6, 10) if family == "Flux" else (6,):
        assert_as_stock(fused, stock, run, length)
    assert fusions(report) == EXPECTED[family], str(report)
    assert all(entry.note in str(report) for entry in report.fused + report.unfused)
    # One call is watched, since its loop over the experts cannot be traced.
    assert report.share_fused == (0.5 if family == "Qwen3Next" else 1)


def four_products(m, x, cos, sin):
    (a, b), cos, sin = heads(m, x).chunk(2, -1), cos[..., :8], sin[..., :8]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).flatten(2)


def turned_backwards(m, x, cos, sin):
    q = heads(m, x)
    return (q * cos - turned(q) * sin).flatten(2)


def scaled_unevenly(m, x, cos, sin):
    q = heads(m, x)
    return (q * cos + turned(q) * 1.01 * sin).flatten(2)


def learned_tables(m, x, cos, sin):
    q = heads(m, x)
    return (q * (cos * m.b.bias[:16]) + turned(q) * sin).flatten(2)


def nudged(m, x, cos, sin):
    """The probe's values are too large to show it."""
    q = heads(m, x)
    return (q * cos + 1e-6 + turned(q) * sin).flatten(2)


def narrowed(m, x, cos, sin):
    """The probe's values are too near 1 to show it."""
    return m.norm(x).half().to(x.dtype) * (1 + m.a(x))


def read_twice(m, x, cos, sin):
    y = m.norm(x)
    return F.silu(y) + m.a(y)


def written_between(m, x, cos, sin):
    scale = m.a(x)
    factor = 1 + scale
    y = m.norm(x)
    scale.zero_()
    return y * factor


def partly_without_gradient(m, x, cos, sin):
    with torch.no_grad():
        y = m.norm(x)
    return y * (1 + m.a(x))


def rounds_otherwise(m, x, cos, sin):
    return (m.norm(x).half() * (1 + m.a(x).half()) + m.b(x).half()).to(x.dtype)


def sum_read_early(m, x, cos, sin):
    total = x + m.a(x)
    return m.norm(total) * (1 + m.b(total))


BODIES = {
    whole: (WHOLE, None),
    four_products: ({ROTATION: 1}, None),
    lambda m, x, *_: F.silu(m.norm(x).transpose(0, 1), inplace=True).transpose(0, 1): ({"SiLU": 1}, None),
    lambda m, x, *_: m.head_norm((x + m.a(x)).unflatten(-1, (2, 16))).flatten(2): ({ADD: 1}, None),
    turned_backwards: ({ROTATION: 1}, None),
    scaled_unevenly: ({}, "other values"),
    learned_tables: ({}, "needs a gradient"),
    nudged: ({}, "nothing to fuse"),
    narrowed: ({}, "float16's range"),
    read_twice: ({}, "nothing to fuse"),
    written_between: ({}, "a write in place"),
    partly_without_gradient: ({}, "a change of mode"),
    rounds_otherwise: ({}, "round them otherwise"),
    sum_read_early: ({MODULATION: 1}, "the sum is read before"),
}


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.__name__.strip("<>"))
def test_a_users_own_code_is_fused_only_where_that_changes_nothing(kernel_device, body):
    (fused, stock, report), (expected, reason) = pair(body, kernel_device), BODIES[body]
    assert_as_stock(stock, fused, run)
    assert fusions(report) == expected and "could not be captured" not in str(report), str(report)
    assert reason is None or any(reason in entry.note for entry in report.unfused), str(report)
    assert torch.equal(torch.random.get_rng_state(), torch.Generator().manual_seed(3).get_state())


def test_a_write_that_nothing_in_the_block_reads_stays(kernel_device):
    def body(m, x, cos, sin):
        torch.add(cos, sin, out=m.kept)
        return m.norm(x)

    fused, stock, _ = pair(body, kernel_device)
    for model in (fused, stock):
        for layer in model.layers:
            layer.kept = torch.zeros(6, 1, 16, device=kernel_device, dtype=BF16)
        run(model)
    assert torch.equal(fused.layers[1].kept, stock.layers[1].kept) and stock.layers[1].kept.any()


def test_lengths_checkpoints_and_later_hooks(kernel_device, graphs):
    fused, stock, _ = pair(whole, kernel_device)
    for length in (6, 7):
        assert_as_stock(fused, stock, run, length)
    count = len(graphs)
    for length in (9, 20):
        assert_as_stock(fused, stock, run, length)
    for is_reentrant in (False, True):
        fused.call = lambda *given: checkpoint(*given, use_reentrant=is_reentrant)  # noqa: B023
        for model in (fused, stock):
            model.zero_grad()
            run(model).float().square().sum().backward()
        close(
            fused.first.weight.grad,
            stock.first.weight.grad,
            rtol=0.05,
            atol=0.05 * stock.first.weight.grad.max().item(),
        )
        assert is_reentrant or len(graphs) == count

    fused.call, seen = stock.call, []
    for model in (fused, stock):
        model.layers[1].head_norm.register_forward_hook(lambda module, inputs, y: seen.append(y) or 2 * y)
    assert_as_stock(fused, stock, run)
    close(*seen, rtol=0.02, atol=0.02)


def test_a_changed_norm_is_probed_again(kernel_device):
    fused, stock, _ = pair(whole, kernel_device)
    for model in (fused, stock):
        model.layers[0].norm = nn.LayerNorm(32, device=kernel_device, dtype=BF16)
    report = ours.patch(fused, fuse="always")
    fused.layers[0].norm.eps = stock.layers[0].norm.eps = 0.5
    assert_as_stock(fused, stock, run)
    assert [entry.note for entry in report.fused if entry.class_name == "LayerNorm"] == [f"with {ADD}"]


def test_second_derivatives_and_inference(kernel_device):
    def body(m, x, cos, sin):
        q = m.a(m.norm(x)).unflatten(-1, (2, 16))
        return x + F.silu((q * cos + turned(q) * sin).flatten(2)) * m.b(x)

    fused, stock, report = pair(body, kernel_device, torch.float32)

    def slope(model):
        return torch.autograd.grad(run(model).square().sum(), model.first.weight, create_graph=True)[0]

    assert_as_stock(fused, stock, slope)
    assert len(report.fused) == 3
    with torch.inference_mode():
        close(run(fused), run(stock), rtol=1e-4, atol=1e-4)


def test_what_cannot_be_captured_runs_quietly_as_plain_patch(kernel_device, caplog, graphs):
    def body(m, x, cos, sin):
        return m.norm(x + m.a(x)) if x.sum() > -1e9 else x

    fused, stock, report = pair(body, kernel_device)
    with warnings.catch_warnings(), caplog.at_level(logging.WARNING):
        warnings.simplefilter("error", UserWarning)
        for _ in range(2):
            assert_as_stock(fused, stock, run)
    assert not (report.fused or graphs or caplog.records) and "could not be captured" in str(report)
    with pytest.raises(RuntimeError):
        pair(whole, kernel_device)[0].layers[0](*[torch.ones(2, 3, 5, device=kernel_device)] * 3)


def test_a_block_that_changes_at_every_call_is_not_captured_without_end(kernel_device, graphs):
    def body(m, x, cos, sin):
        m.name += "+"
        return m.norm(x)

    fused, stock, report = pair(body, kernel_device)
    for layer in (*fused.layers, *stock.layers):
        layer.name = ""
    for _ in range(10):
        close(run(fused), run(stock))
    assert fused.layers[1].name == 10 * "+" and len(graphs) <= 8 and "more than 8 graphs" in str(report)


def test_autocast_lora_generate_and_copies(kernel_device, tmp_path, graphs):
    peft = pytest.importorskip("peft")
    stock, run_model = built("Qwen3")
    fused = copy.deepcopy(uneven(stock, kernel_device, torch.float32))
    report, tokens = ours.patch(fused, fuse="always"), torch.tensor([[5, 6, 7]], device=kernel_device)
    assert torch.equal(*(model.generate(tokens, max_new_tokens=4, do_sample=False) for model in (fused, stock)))
    assert len(graphs) <= 2 * GRAPHS_WITH_A_CACHE and report.share_fused == 1  # for the prompt, and for one token
    graphs.clear()
    fused.save_pretrained(tmp_path)
    close(type(stock).from_pretrained(tmp_path).to(kernel_device).state_dict(), stock.state_dict(), rtol=0, atol=0)

    torch.save(copy.deepcopy(fused), file := io.BytesIO())
    models = [torch.load(io.BytesIO(file.getvalue()), weights_only=False), stock]
    for number, model in enumerate(models):
        torch.manual_seed(0)
        model.gradient_checkpointing_enable()
        settings = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        models[number] = peft.get_peft_model(model, settings).train()
    assert_as_stock(*models, torch.autocast(kernel_device, BF16)(run_model), 6)
    if torch.__version__ < "2.8":  # inside a checkpoint, a block runs its own forward there
        assert not graphs
    else:
        assert len(graphs) <= 2 and "'rotary_dim': 16" in str(graphs[0])

    ours.unpatch(fused)
    assert all(type(a) is type(b) for a, b in zip(fused.modules(), built("Qwen3")[0].modules(), strict=True))
    assert not [name for module in fused.modules() for name in vars(module) if "cupy" in name]


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_trainer_takes_stocks_steps(kernel_device, tmp_path, compiles):
    transformers = pytest.importorskip("transformers")
    stock = uneven(built("Qwen3")[0], kernel_device, torch.float32)
    fused, data = copy.deepcopy(stock), [{"input_ids": row, "labels": row} for row in torch.randint(3, 96, (2, 8))]
    report = ours.patch(fused, fuse="always")

    def losses(model, **more):
        settings = {"max_steps": 3, "logging_steps": 1, "learning_rate": 1e-2, "use_cpu": kernel_device == "cpu"}
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, report_to=[], **settings, **more), train_dataset=data
        )
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:3]]

    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        found, wanted = losses(fused, torch_compile=compiles), losses(stock)
    assert found == pytest.approx(wanted, rel=2e-3) and wanted[2] < 0.9 * wanted[0]
    assert {ROTATION, ADD} <= set(fusions(report)) and (SWIGLU in fusions(report)) != compiles  # Inductor keeps that


def test_exclude(kernel_device):
    fused, _, report = pair(whole, kernel_device, exclude=["layers.0", "*.nothing"])
    assert [entry.name for entry in report.left if "excluded" in entry.note] == ["layers.0.norm", "layers.0.head_norm"]
    assert ["forward" in vars(layer) for layer in fused.layers] == [False, True]


@pytest.mark.parametrize("how", ["whole", "by block", "checkpointed"])
@pytest.mark.sampled(2)
def test_the_pass_runs_ahead_of_inductor_and_keeps_an_earlier_one(kernel_device, how):
    """On the CPU, where Inductor's own code takes long to compile, the graph that it would lower is interpreted."""
    from torch._inductor.compile_fx import compile_fx

    fused, stock, report = pair(whole, kernel_device)
    fused.call = fused.call if how != "checkpointed" else lambda *given: checkpoint(*given, use_reentrant=False)
    earlier, lowered = [], []

    def interpret(graph, inputs, **_):
        lowered.append(graph.code)
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    backend = "inductor" if kernel_device == "cuda" else lambda graph, inputs: compile_fx(graph, inputs, interpret)
    for module in fused.layers if how == "by block" else [fused]:
        module.compile(backend=backend, fullgraph=True, dynamic=how == "by block")
    settings = {"pre_grad_custom_pass": earlier.append, "emulate_precision_casts": True}
    with torch._inductor.config.patch(settings), torch._functorch.config.patch(enable_autograd_cache=False):
        found, wanted = results(fused, run), results(stock, run)
    assert_same_gradients(found[:1], wanted[:1], 0.03)
    assert_same_gradients(found[1:], wanted[1:], 0.04)
    if how == "checkpointed" and torch.__version__ < "2.8":
        return  # it shows a pass nothing inside a checkpoint
    assert earlier and set(fusions(report)) == {ROTATION, ADD} | ({FORK} & set(fusions(report)))
    assert kernel_device == "cuda" or ("cos sin -> y" in lowered[0] and "mark" not in lowered[0])


def test_a_graph_that_breaks_inside_a_block_is_fused_in_pieces(kernel_device):
    def body(m, x, cos, sin):
        torch._dynamo.graph_break()
        return whole(m, x, cos, sin)

    def backend(graph, inputs):
        torch._inductor.config.pre_grad_custom_pass(graph.graph)
        graph.recompile()
        return graph

    fused, stock, report = pair(body, kernel_device)
    with torch._inductor.config.patch(pre_grad_custom_pass=lambda graph: None):
        fused.compile(backend=backend)
        assert_as_stock(fused, stock, run)
    assert fusions(report) == {ROTATION: 1, ADD: 1}


def test_a_model_that_did_not_ask_is_not_fused_and_an_export_has_no_mark(kernel_device):
    fused = pair(whole, kernel_device)[0]
    given = [torch.ones(shape, device=kernel_device, dtype=BF16) for shape in ((3, 6, 32), (6, 1, 16), (6, 1, 16))]
    assert "mark" not in torch.export.export(fused, tuple(given), strict=True).graph_module.code
    ours.patch(fused)
    codes = []
    torch.compile(fused, backend=lambda graph, _: codes.append(graph.code) or graph, fullgraph=True)(*given)
    assert "cupy_rmsnorm.run" in codes[0] and "mark" not in codes[0]
