"""A fused block means what its own forward means, whatever eager PyTorch allows in it or around it."""

import contextlib
import copy
import functools
import gc
import io
import logging
import pickle
import random
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close as close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import cupy_rmsnorm.torch as ours

from ...support.fusing import (
    ADD,
    BF16,
    MODULATION,
    ROTATION,
    Block,
    assert_as_stock,
    assert_near,
    assert_same_gradients,
    fusions,
    heads,
    inputs,
    needs_fusing,
    pair,
    run,
    turned,
    uneven,
    whole,
)
from ...support.models import built, small_model, timm

pytestmark = needs_fusing
F32 = torch.float32
# Torch 2.7 cannot say which hooks hold the saved tensors, so there a checkpointed block runs its own forward.
FUSES_IN_CHECKPOINTS = torch.__version__ >= "2.8"
in_checkpoint = functools.partial(checkpoint, use_reentrant=False)


def added(m, x, *_):
    """The smallest block with something to fuse."""
    total = x + m.a(x)
    return total + m.b(m.norm(total))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3 / 8

    @staticmethod
    def backward(ctx, dy):
        return dy * 3 / 8 * ctx.saved_tensors[0] ** 2


def with_checkpoint(m, x, *_):
    return added(m, x) + in_checkpoint(lambda x: F.dropout(m.a(x), 0.3) * x, x)


def with_assertion(m, x, *_):
    assert torch.isfinite(x).all()
    return added(m, x)


def with_attention_backend(m, x, *_):
    with sdpa_kernel(SDPBackend.MATH):
        return added(m, F.scaled_dot_product_attention(x, x, x))


REFUSED = {
    "checkpoint": (with_checkpoint, "a gradient checkpoint"),
    "function": (lambda m, x, *_: added(m, Cube.apply(x.tanh())), "an autograd.Function"),
    "numpy": (lambda m, x, *_: added(m, x) * torch.from_numpy(np.random.rand(32)).to(x), "could not be captured"),
    "random": (lambda m, x, *_: added(m, x) * random.random(), "could not be captured"),
    "assertion": (with_assertion, "could not be captured"),
    "backend": (with_attention_backend, "could not be captured"),
    "transform": (lambda m, x, *_: added(m, torch.vmap(torch.sin)(x)), "could not be captured"),
    "unknown": (lambda m, x, *_: added(m, torch.compiler.allow_in_graph(_halved)(x)), "could not be captured"),
}


def _halved(x):
    return x / 2


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_graph_cannot_repeat_exactly_runs_the_blocks_own_forward(kernel_device, name):
    body, reason = REFUSED[name]
    fused, stock, report = pair(body, kernel_device, F32)

    def slope(model):
        np.random.seed(0), random.seed(0)
        return torch.autograd.grad(run(model).square().sum(), model.first.weight, create_graph=name != "backend")[0]

    if name == "backend":
        close(slope(fused), slope(stock), rtol=1e-3, atol=1e-3)
    else:
        assert_as_stock(fused, stock, slope)
    assert report.share_fused == 0 and reason in str(report), str(report)


def test_an_assertion_is_pythons(kernel_device):
    fused, _, _ = pair(with_assertion, kernel_device, F32)
    x, cos, sin = inputs(fused)
    fused(x, cos, sin)
    with pytest.raises(AssertionError):
        fused(x * torch.nan, cos, sin)
    assert fused(x, cos, sin).isfinite().all()


def gated(m, x, *_):
    """Stock saves the sigmoid where we save a, and both have one shape."""
    hidden = m.norm(x + m.a(x))
    return x + torch.sigmoid(m.a(hidden)) * m.b(hidden)


def hooked(model):
    return model.layers[0].a.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    "change", ["a mode in backward", "a mode in forward", "a hook comes", "a hook goes", "lengths"]
)
def test_a_recomputation_takes_its_forwards_route(kernel_device, change):
    fused, stock, report = pair(gated, kernel_device, F32)
    gradients = []
    for model in (fused, stock):
        model.call, counter = in_checkpoint, FlopCounterMode(display=False)
        hook = hooked(model) if change == "a hook goes" else None
        with counter if change == "a mode in forward" else contextlib.nullcontext():
            loss = run(model).square().sum()
        hook.remove() if hook else hooked(model) if change == "a hook comes" else None
        loss = loss + run(model, 9 if change == "lengths" else 6).sin().sum()
        with counter if change == "a mode in backward" else contextlib.nullcontext():
            loss.backward()
        gradients.append([each.grad for each in model.parameters() if each.grad is not None])
    assert_same_gradients(*gradients, 1e-3)
    assert (report.share_fused > 0) == FUSES_IN_CHECKPOINTS


def test_one_checkpoint_around_two_calls_of_a_block_and_inside_another(kernel_device):
    fused, stock, _ = pair(gated, kernel_device, F32)

    def twice(layer, x, *tables):
        x = layer(x, *tables)
        with FlopCounterMode(display=False) if torch._C._current_graph_task_id() < 0 else contextlib.nullcontext():
            x = layer(x, *tables)
        return in_checkpoint(layer, x, *tables)

    fused.call = stock.call = functools.partial(in_checkpoint, twice)
    assert_as_stock(fused, stock, run)


def test_hooks_on_saved_tensors_that_we_do_not_know(kernel_device):
    fused, stock, report = pair(gated, kernel_device, F32)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
        assert_as_stock(fused, stock, run)
    assert report.share_fused == 0 and "hooks on saved tensors" in str(report)
    with torch.autograd.graph.save_on_cpu():
        assert_as_stock(fused, stock, run)
    assert (report.share_fused > 0) == FUSES_IN_CHECKPOINTS


def test_hidden_states_asked_for_between_a_checkpointed_forward_and_its_backward(kernel_device):
    stock = uneven(built("Qwen3")[0], kernel_device).train()
    fused, tokens = copy.deepcopy(stock), torch.arange(12, device=kernel_device).view(2, 6)
    ours.patch(fused, fuse="always")

    def both(model):
        model.gradient_checkpointing_enable()
        first = model(tokens, use_cache=False).logits
        return first + model(tokens, use_cache=False, output_hidden_states=True, output_attentions=False).logits

    assert_as_stock(fused, stock, both)


@pytest.mark.parametrize("is_random", [False, True])
def test_an_exception_inside_a_with_leaves_the_mode(kernel_device, is_random):
    def body(m, x, cos, sin):
        m.calls += [None] if not is_random else []
        x = added(m, F.dropout(x, 0.1 * is_random))
        with torch.autocast(x.device.type, enabled=False), torch.no_grad():
            factor = torch.linalg.cholesky(cos[0, :, :1].float().square() + sin[0, :, :1].float())
        return x * factor

    fused, stock, report = pair(body, kernel_device, F32)
    for model in (fused, stock):
        for layer in model.layers:
            layer.calls = []
        x, cos, sin = inputs(model)
        with torch.autocast(kernel_device, BF16):
            model(x, cos, sin.abs())
            with pytest.raises(torch.linalg.LinAlgError):
                model(x, cos, -9 - sin.abs() - cos.square())
            assert torch.is_autocast_enabled(kernel_device) and torch.is_grad_enabled()
        # Autocast drops its casts of the weights only when the outermost `with` is left.
        with torch.no_grad():
            model.first.weight.zero_(), model.first.bias.zero_()
        with torch.autocast(kernel_device, BF16):
            assert not model.first(x).any()
    assert fused.layers[0].calls == stock.layers[0].calls and ADD in fusions(report)


def test_an_exception_that_the_block_catches(kernel_device, caplog):
    def body(m, x, cos, sin):
        try:
            factor = torch.linalg.cholesky(sin[0, :, :1].float())
        except RuntimeError:
            factor = 2.0
        return added(m, x) * factor

    fused, stock, report = pair(body, kernel_device, F32)
    x, cos, sin = inputs(fused)
    for sign in (1, -1, 1):
        close(fused(x, cos, sign * sin.abs()), stock(x, cos, sign * sin.abs()), rtol=1e-4, atol=1e-4)
    assert "its graph raised" in str(report) and "no longer fused" in caplog.text


class Scaled(nn.Module):
    def forward(self, x):
        return self.scaled(x)

    def scaled(self, x):
        return 2 * x


@pytest.mark.parametrize("what", ["forward", "method", "code", "block", "instance", "child", "hooks"])
def test_code_that_is_replaced_after_capture(kernel_device, monkeypatch, what):
    fused, stock, report = pair(lambda m, x, *_: m.last(added(m, x)), kernel_device, F32)
    layers = [*fused.layers, *stock.layers]
    for layer in layers:
        layer.last = Scaled()
    before = run(fused)
    if what in ("forward", "method"):
        monkeypatch.setattr(Scaled, "scaled" if what == "method" else what, lambda self, x: 3 * x)
    elif what == "code":  # as IPython's autoreload does
        monkeypatch.setattr(Scaled.scaled, "__code__", (lambda self, x: 3 * x).__code__)
    elif what == "block":
        monkeypatch.setattr(Block, "forward", lambda self, x, *_: added(self, x))
    for layer in layers:
        if what == "instance":
            layer.last.forward = torch.sin
        if what in ("child", "hooks"):
            layer.last = Scaled() if what == "child" else layer.last
            layer.last._forward_hooks = type(layer.last._forward_hooks)()
            layer.last.register_forward_hook(lambda module, args, y: -y)
    assert_as_stock(fused, stock, run)
    assert not torch.allclose(run(fused), before) and ADD in fusions(report)


def test_a_hook_for_every_module(kernel_device):
    fused, stock, _ = pair(added, kernel_device, F32)
    run(fused)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y / 2):
        assert_as_stock(fused, stock, run)


def test_a_function_mode_applies_once_and_a_default_device_is_fused(kernel_device):
    class Halving(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result / 2 if function is F.linear else result

    fused, stock, report = pair(added, kernel_device, F32)
    with Halving():
        assert_as_stock(fused, stock, run)
    given = inputs(fused)
    with torch.device(kernel_device):
        close(fused(*given), stock(*given), rtol=1e-4, atol=1e-4)
    assert report.share_fused == 0.5


def test_a_symbolic_number_is_not_fused_away(kernel_device):
    def body(m, x, cos, sin):
        q = heads(m, x)
        return added(m, (q * cos + m.sign * turned(q) * sin).flatten(2))

    fused, stock, report = pair(body, kernel_device, F32)
    for sign in (-1, 1, -1):
        for layer in (*fused.layers, *stock.layers):
            layer.sign = sign
        assert_as_stock(fused, stock, run)
    assert "a number that changes" in str(report) and report.share_fused == 1


def test_parameters_that_change_in_place(kernel_device):
    def body(m, x, cos, sin):
        angles = cos * m.frequencies
        q = heads(m, x)
        return m.norm(x + (q * angles.cos() + turned(q) * angles.sin()).flatten(2))

    fused, stock, report = pair(body, kernel_device)
    for model in (fused, stock):
        del model.layers[1]
        model.layers[0].frequencies = nn.Parameter(torch.ones(16, device=kernel_device, dtype=BF16), False)
    run(fused), run(fused)
    assert ROTATION in fusions(report)
    for change in (lambda layer: layer.frequencies.requires_grad_(), lambda layer: layer.norm.float()):
        change(fused.layers[0]), change(stock.layers[0])
        found, wanted = run(fused), run(stock)
        assert found.dtype == wanted.dtype
        gradients = [
            torch.autograd.grad(y.sin().sum(), m.layers[0].frequencies) for y, m in ((found, fused), (wanted, stock))
        ]
        assert_same_gradients(*gradients, 0.05)
    assert report.share_fused == 1


def test_code_that_asks_whether_it_is_compiled_takes_its_eager_branch(kernel_device):
    def body(m, x, *_):
        questions = torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, torch.compiler.is_exporting
        return added(m, x) * (1 + sum([question() for question in questions]))

    fused, stock, report = pair(body, kernel_device, F32)
    assert_as_stock(fused, stock, run)
    assert report.share_fused == 1


def test_a_warning_that_is_given_once_is_still_given(kernel_device, caplog):
    logger = logging.getLogger("a model's")
    logger.warning_once = functools.cache(logger.warning)
    fused, _, report = pair(lambda m, x, *_: logger.warning_once("slow") or added(m, x), kernel_device, F32)
    run(fused), run(fused)
    assert [record.message for record in caplog.records if record.name == logger.name] == ["slow"]
    assert report.share_fused == 1


def test_a_layout_that_another_attention_backend_gives(kernel_device, graphs):
    def body(m, x, *_):
        q = m.a(x).view(3, -1, 2, 16).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, q, q).transpose(1, 2).contiguous().view(3, -1, 32)
        return m.norm(x + mixed)

    fused, stock, report = pair(body, kernel_device)
    assert_as_stock(fused, stock, run)
    with sdpa_kernel(SDPBackend.MATH):
        assert_as_stock(fused, stock, run)
    assert report.share_fused == 1 and len(graphs) == 2 and "contiguous" in str(graphs[0]).partition("fused_norm")[0]


_is_transposed = [False]


@torch.library.custom_op("tests::mispredicted", mutates_args=())
def mispredicted(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(0, 1).contiguous().transpose(0, 1) if _is_transposed[0] else x.clone()


mispredicted.register_fake(torch.empty_like)


def test_our_results_lie_as_the_trace_took_them_to(kernel_device, monkeypatch):
    def body(m, x, *_):
        total = x + mispredicted(x)
        return (m.norm(total).view(-1, 32) * total.view(-1, 32)).view(x.shape)

    fused, stock, report = pair(body, kernel_device, F32)
    monkeypatch.setattr(f"{__name__}._is_transposed", [True])
    with torch.no_grad():
        close(run(fused), run(stock), rtol=1e-4, atol=1e-4)
    assert report.share_fused == 1 and ADD in fusions(report)


def test_batched_gradients(kernel_device):
    fused, stock, report = pair(whole, kernel_device, F32)
    x, cos, sin = inputs(fused, 2)

    def jacobian(model):
        return torch.autograd.functional.jacobian(lambda x: model(x, cos, sin).sum((0, 2)), x, vectorize=True)

    def by_vmap(model):
        y = model(leaf := x.clone().requires_grad_(), cos, sin)
        return torch.vmap(lambda dy: torch.autograd.grad(y, leaf, dy)[0])(torch.stack([y, y.sin()]).detach())

    for derive in (jacobian, by_vmap):
        assert_same_gradients([derive(fused)], [derive(stock)], 1e-3)
    assert report.share_fused == 1


def test_the_caller_may_change_what_stock_does_not_save(kernel_device):
    fused, stock, report = pair(lambda m, x, scale, shift: m.a(m.norm(x) * (1 + scale) + shift), kernel_device, F32)

    def changing(model):
        scale, shift = (model.first.bias.view(1, 1, 32) * factor for factor in (2, 3))
        y = model(inputs(model)[0], scale, shift)
        scale += 1
        shift += 1
        return y

    assert_as_stock(fused, stock, changing)
    assert MODULATION in fusions(report)


def test_a_rotation_that_the_block_returns_may_be_changed(kernel_device):
    def body(m, x, cos, sin):
        q = m.a(m.norm(x)).unflatten(-1, (2, 16))
        return (q * cos + turned(q) * sin).flatten(2)

    fused, stock, report = pair(body, kernel_device, F32)
    assert_as_stock(fused, stock, lambda model: run(model).add_(1))
    assert "the caller may change" in str(report)


SETTINGS = {
    "disabled": lambda: torch._dynamo.config.patch(disable=True),
    "no recompiling": lambda: torch.compiler.set_stance("fail_on_recompile"),
    "forced eager": lambda: torch.compiler.set_stance("force_eager"),
    "errors": lambda: torch._dynamo.config.patch(error_on_recompile=True, suppress_errors=True, recompile_limit=1),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_dynamos_settings_are_for_what_the_user_compiles(kernel_device, name):
    fused, stock, report = pair(added, kernel_device, F32)
    with SETTINGS[name]():
        assert_as_stock(fused, stock, run)
        with torch.no_grad():
            close(run(fused), run(stock), rtol=1e-4, atol=1e-4)
    assert report.share_fused == (name != "disabled")
    torch.compiler.reset()
    assert_as_stock(fused, stock, run)


def test_no_argument_keeps_a_mark(kernel_device):
    fused, _, _ = pair(whole, kernel_device, F32)
    given = inputs(fused)
    fused(*given)
    assert not any(map(vars, given))


# ---- Few graphs.


def test_a_width_that_is_the_length_compiles_no_kernel_for_each(kernel_device, monkeypatch):
    from cupy_rmsnorm.torch._dispatch import activation

    def body(m, x, *_):
        a, b = torch.cat([x, m.a(x)], 2).transpose(1, 2).contiguous().chunk(2, 1)
        return added(m, (a.contiguous() * torch.sigmoid(b.contiguous())).transpose(1, 2).contiguous())

    monkeypatch.setattr(activation, "launch", None)
    fused, stock, report = pair(body, kernel_device, F32)
    for length in (6, 8):
        assert_as_stock(fused, stock, run, length)
    assert report.share_fused == 1


def test_layers_that_differ_in_a_number_share_a_graph(kernel_device, graphs):
    def body(m, x, *_):
        mixed = F.scaled_dot_product_attention(x, x, x, scale=1 / m.number)
        return added(m, F.dropout(mixed, m.rate)) / m.number

    fused, stock, report = pair(body, kernel_device, F32, layers=6)
    for model in (fused, stock):
        for number, layer in enumerate(model.layers, 2):
            layer.number, layer.rate = number, number / 50
    assert_as_stock(fused, stock, run)
    assert len(graphs) == 2 and report.share_fused == 1


def test_a_vit_with_stochastic_depth(kernel_device, graphs):
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 32, "depth": 12, "num_heads": 2, "num_classes": 8}
    stock = uneven(timm().models.VisionTransformer(**sizes, drop_path_rate=0.3), kernel_device, F32)
    fused, images = copy.deepcopy(stock), torch.randn(4, 3, 8, 8, device=kernel_device)
    report = ours.patch(fused, fuse="always")
    assert_as_stock(fused, stock, lambda model: model(images))
    assert len(graphs) <= 3 and report.share_fused == 1


@pytest.mark.parametrize("cause", ["length", "layer"])
def test_a_block_that_needs_a_graph_for_each_value_soon_stops_and_quietly(kernel_device, graphs, cause, caplog, capfd):
    def body(m, x, *_):
        if cause == "layer":
            return added(m, x) * (1, 2, 3, 4, 5, 6, 7, 8, 9, 10)[m.number] / 4
        return added(m, torch.cat([x[:, start : start + 2].flip(1) for start in range(0, x.shape[1], 2)], 1))

    fused, stock, report = pair(body, kernel_device, F32, layers=10 if cause == "layer" else 1)
    for model in (fused, stock):
        for number, layer in enumerate(model.layers):
            layer.number = number
    with warnings.catch_warnings(), caplog.at_level(logging.WARNING), torch.no_grad():
        warnings.simplefilter("error")
        for length in (4, 6, 8, 10, 12):
            assert_near(run(fused, length), run(stock, length), 1e-4)
    assert len(graphs) == (2 if cause == "length" else 8) and not capfd.readouterr().err
    assert ("for each length" if cause == "length" else "more than 8 graphs") in str(report), str(report)


@pytest.mark.parametrize("requests", [2, pytest.param(7, marks=pytest.mark.thorough)])
@torch.no_grad()
def test_flux_requests_of_different_sizes(kernel_device, graphs, requests):
    stock = uneven(built("Flux")[0], kernel_device)
    fused, draw = copy.deepcopy(stock), lambda *shape: torch.randn(shape, device=kernel_device, dtype=BF16)
    report = ours.patch(fused, fuse="always")
    for batch, image, text in [(2, 8, 8), (3, 12, 5), (1, 16, 7), (1, 9, 9), (4, 4, 16), (2, 64, 3), (1, 20, 12)][
        :requests
    ]:
        given = {"encoder_hidden_states": draw(batch, text, 16), "pooled_projections": draw(batch, 16)}
        given |= {"hidden_states": draw(batch, image, 8), "txt_ids": draw(text, 3), "img_ids": draw(image, 3)}
        found, wanted = (model(**given, timestep=given["pooled_projections"][:, 0]).sample for model in (fused, stock))
        assert_same_gradients([found], [wanted], 0.01)
    assert len(graphs) <= (2 if requests == 2 else 6) and report.share_fused == 1  # it has two kinds of block


# ---- Other libraries, and copies.


@pytest.mark.parametrize("order", ["cache first", "patch first"])
@torch.no_grad()
def test_a_step_cache_finds_the_blocks_class(kernel_device, order):
    diffusers = pytest.importorskip("diffusers")
    stock, run_flux = built("Flux")
    fused = copy.deepcopy(uneven(stock, kernel_device))
    steps = [lambda: fused.enable_cache(diffusers.FirstBlockCacheConfig(0.2)), lambda: ours.patch(fused, fuse=True)]
    for step in steps if order == "cache first" else steps[::-1]:
        step()
    stock.enable_cache(diffusers.FirstBlockCacheConfig(0.2))
    with fused.cache_context("cond"), stock.cache_context("cond"):
        for _ in range(2):
            assert_same_gradients([run_flux(fused, 6)], [run_flux(stock, 6)], 0.01)
    assert type(fused.transformer_blocks[0]) is type(stock.transformer_blocks[0])
    assert "calls ran unfused: the call was too small" in str(
        ours.PatchReport((), (), fused.transformer_blocks[0]._cupy_rmsnorm_fusion.log)
    )


def _pickled(module):
    return pickle.load(io.BytesIO(pickle.dumps(module)))


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, _pickled, lambda m: m._replicate_for_data_parallel()])
def test_a_copy_of_a_block_runs_itself_and_not_the_original(kernel_device, copied):
    fused, _, _ = pair(added, kernel_device, F32)
    twin, given = copied(fused.layers[0]), inputs(fused)
    twin.body = lambda m, x, *_: -x
    assert torch.equal(twin(*given), -given[0]) and type(twin) is Block


@contextlib.contextmanager
def no_garbage_collection():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@pytest.mark.parametrize("body", [added, with_assertion], ids=["fused", "refused"])
@pytest.mark.parametrize("dropped", ["the model", "a copy", "a block"])
@pytest.mark.skipif(torch.__version__ < "2.8", reason="there a block holds itself, until the next collection")
def test_a_model_that_is_dropped_is_freed_at_once(kernel_device, dropped, body):
    fused, _, report = pair(body, kernel_device, F32)
    fused = copy.deepcopy(fused) if dropped == "a copy" else fused
    with no_garbage_collection():
        run(fused).sum().backward()
        weights = [weakref.ref(each.untyped_storage()) for each in fused.layers[0].parameters()]
        if dropped == "a block":
            del fused.layers[0]
        else:
            del fused
        assert not any(each() is not None for each in weights)
    assert report.share_fused == (body is added and dropped != "a copy")


@pytest.mark.parametrize("options", [{}, {"fuse": "always"}], ids=str)
@pytest.mark.skipif(torch.__version__ < "2.8", reason="there a block holds itself, until the next collection")
def test_a_model_of_transformers_is_freed_at_once(kernel_device, options):
    model, tokens = (
        small_model("Qwen3", rms_norm_eps=3e-6).to(kernel_device),
        torch.ones(2, 6, device=kernel_device).long(),
    )
    with no_garbage_collection():
        ours.patch(model, **options)
        model(tokens, labels=tokens).loss.backward()
        model.generate(tokens, max_new_tokens=2)
        weights = [weakref.ref(each.untyped_storage()) for each in model.parameters()]
        del model
        assert not any(each() is not None for each in weights)


def test_a_forward_outlives_its_block(kernel_device):
    fused, stock, report = pair(added, kernel_device, F32)
    forward, given = fused.layers[0].forward, inputs(fused)
    del fused
    close(forward(*given), stock.layers[0](*given))
    assert report.share_fused == 1


def test_a_cached_function_keeps_its_table(kernel_device):
    @functools.lru_cache
    def table(width):
        return torch.randn(width, device=kernel_device)

    fused, stock, report = pair(lambda m, x, *_: added(m, F.dropout(x, 0.2)) * table(32), kernel_device, F32)
    found = [(torch.manual_seed(seed), run(fused))[1] for seed in (1, 2)]
    table.cache_clear()
    close(found, [(torch.manual_seed(seed), run(stock))[1] for seed in (1, 2)])
    assert "it calls `table`, whose cache a graph would bypass" in str(report)


def test_a_cached_number_is_the_caches_until_that_is_cleared(kernel_device):
    numbers = iter([2.0, 3.0])
    factor = functools.cache(lambda name: next(numbers))
    fused, stock, report = pair(lambda m, x, *_: added(m, x) * factor("gain"), kernel_device, F32)
    for _ in range(2):
        assert_as_stock(fused, stock, run)
        assert_as_stock(fused, stock, run)
        factor.cache_clear()
    assert report.share_fused == 1


@torch.no_grad()
def test_a_function_that_is_replaced_after_capture(kernel_device, monkeypatch):
    """With the package `kernels`, transformers wraps this one, and Dynamo does not guard it."""
    stock, tokens = uneven(small_model("Llama"), kernel_device, F32), torch.arange(12, device=kernel_device).view(2, 6)
    report = ours.patch(fused := copy.deepcopy(stock), fuse="always")
    before = fused(tokens, use_cache=False).logits
    monkeypatch.setattr(f"{type(stock).__module__}.apply_rotary_pos_emb", lambda q, k, *_: (q * 90, k))
    close(found := fused(tokens, use_cache=False).logits, stock(tokens).logits, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(found, before, atol=1e-3) and report.share_fused == 1, str(report)


OFFSET = 1e-6


class NormWithGlobal(nn.Module):
    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + OFFSET)).to(x.dtype)


@pytest.mark.parametrize("what", ["a global", "an attribute", "the class's forward", "the settings"])
def test_a_norm_that_changes_after_capture(kernel_device, monkeypatch, what):
    fused, stock, _ = pair(added, kernel_device, F32, layers=1)
    for model in (fused, stock):
        model.layers[0].norm = nn.LayerNorm(32, device=kernel_device) if what == "an attribute" else NormWithGlobal()
    report = ours.patch(fused, fuse="always")
    before = run(fused)
    if what == "a global":
        monkeypatch.setattr(f"{__name__}.OFFSET", 0.5)
    elif what == "the class's forward":
        monkeypatch.setattr(NormWithGlobal, "forward", lambda self, x: F.rms_norm(x, (32,), eps=0.5))
    elif what == "an attribute":
        fused.layers[0].norm.eps = stock.layers[0].norm.eps = 0.5
    else:  # the norm alone is patched anew, by other code that is then probed as having another eps
        with monkeypatch.context() as meanwhile:
            meanwhile.setattr(f"{__name__}.OFFSET", 0.5)
            ours.patch(fused.layers[0].norm)
        monkeypatch.setattr(f"{__name__}.OFFSET", 0.5)
    for _ in range(2):
        assert_as_stock(fused, stock, run)
    assert not torch.allclose(run(fused), before) and ADD in fusions(report)
