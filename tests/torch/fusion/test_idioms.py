"""Norms, rotations and residual streams as people write them, and what only looks like one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours
from bench.models import own

from ...support.fusing import (
    ADD,
    ALONE,
    BF16,
    FIRST,
    FORK,
    GATED_ADD,
    LAST_ADD,
    LAST_GATED_ADD,
    MODULATION,
    ROTATION,
    SWIGLU,
    assert_as_stock,
    assert_near,
    assert_same_gradients,
    fusions,
    heads,
    inputs,
    needs_fusing,
    pair,
    results,
    run,
    turned,
    uneven,
)
from ...support.models import small_model, timm

pytestmark = needs_fusing
WRITTEN, L2, RMS, LAYER = (
    "a norm written out",
    "an L2 norm written out",
    "a call of F.rms_norm",
    "a call of F.layer_norm",
)
CASTS, NARROWED, GATE, JOINED = "casts", "the cast to 16 bits", "a gate before it", "the concatenation"


def each_of(bodies):
    return pytest.mark.parametrize("name", bodies)


def check(body, expected, device, dtype=BF16, runs=run):
    """On two lengths, which one graph serves."""
    fused, stock, report = pair(body, device, dtype)
    for length in (6, 9):
        assert_as_stock(fused, stock, runs, length)
    assert fusions(report) == expected and "could not be captured" not in str(report), str(report)
    return report


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def llamas(m, x):
    wide = x.float()
    return m.norm.weight * (wide * torch.rsqrt(mean_square(wide) + 1e-4)).to(x.dtype)


def centred(m, x):
    wide = x.float()
    less = wide - wide.mean(-1, keepdim=True)
    return (less / torch.sqrt(wide.var(-1, keepdim=True, unbiased=False) + 1e-3) * m.a.bias + m.b.bias).type_as(x)


def in_float32(function):
    return lambda m, x: function(x.float()).to(x.dtype)


NORMS = {
    "Llama's": (llamas, {WRITTEN: 1}),
    "F.rms_norm": (lambda m, x: F.rms_norm(x, (x.size(-1),)), {RMS: 1}),
    "F.layer_norm": (lambda m, x: F.layer_norm(x, x.shape[-1:], m.a.bias, m.b.bias, eps=1e-3), {LAYER: 1}),
    "L2": (in_float32(lambda x: x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-3)), {L2: 1, CASTS: 1}),
    "centred": (centred, {WRITTEN: 1}),
    "F.rms_norm with a weight": (lambda m, x: F.rms_norm(x, [32], m.a.bias, 1e-3), {RMS: 1}),
    "a power": (in_float32(lambda x: x * (1e-3 + x.square().sum(2, True) / 32) ** -0.5), {WRITTEN: 1, CASTS: 1}),
    "over its length": (in_float32(lambda x: x / x.norm(dim=-1, keepdim=True)), {L2: 1, CASTS: 1}),
    "T5's": (lambda m, x: (x * torch.rsqrt(mean_square(x.float()) + 1e-3)).to(x.dtype), {WRITTEN: 1, CASTS: 1}),
}


@each_of(NORMS)
@pytest.mark.sampled(3)
def test_a_norm_with_no_module(kernel_device, name):
    """Some rows are so small that eps decides them."""
    norm, expected = NORMS[name]

    def body(m, x, cos, sin):
        return norm(m, x * torch.exp2(4 * cos[..., 0].clamp(max=1) - 6))

    check(body, expected, kernel_device)


RESEMBLING = {
    "eps outside the root": in_float32(lambda x: x / (mean_square(x).sqrt() + 1e-9)),
    "a clamp": in_float32(lambda x: x * mean_square(x).clamp(min=1e-12).rsqrt()),
    "a detached statistic": in_float32(lambda x: x * torch.rsqrt(mean_square(x).detach() + 1e-6)),
    "another tensor's statistic": in_float32(lambda x: x * torch.rsqrt(mean_square(x.sin()) + 1e-6)),
    "an unbiased variance": in_float32(lambda x: (x - x.mean(-1, True)) * x.var(-1, keepdim=True).rsqrt()),
    "the variance of rows that are not centred": in_float32(lambda x: x * x.var(-1, False, True).rsqrt()),
    "along the length": in_float32(lambda x: x * x.pow(2).mean(1, keepdim=True).rsqrt()),
    "all in 16 bits": lambda m, x: x * torch.rsqrt(mean_square(x) + 1e-6),
}


@each_of(RESEMBLING)
@pytest.mark.sampled(2)
def test_what_only_resembles_a_norm_stays(kernel_device, name):
    fused, stock, report = pair(lambda m, x, *_: RESEMBLING[name](m, x), kernel_device)
    assert torch.equal(run(fused), run(stock)) and not report.fused


def test_the_probe_has_rows_that_show_a_wrong_eps(kernel_device, monkeypatch):
    from cupy_rmsnorm.torch._fusion.rules import functions

    monkeypatch.setattr(functions, "_values_of_eps", lambda *_: [2e-8])
    fused, _, report = pair(lambda m, x, *_: F.rms_norm(x, (32,), eps=1e-8), kernel_device)
    run(fused)
    assert not report.fused and "other values" in str(report)


def unnormalised(m, x):
    return m.a(x).view(x.shape[0], -1, 2, 16)


def halves(q, cos, sin):
    return q * cos + turned(q) * sin


def nanochats(q, cos, sin):
    (a, b), cos, sin = q.chunk(2, -1), cos[..., :8], sin[..., :8]
    return torch.cat([a * cos + b * sin, a * (-sin) + b * cos], -1)


def by_matrices(q, cos, sin):
    """They are no rotations, and each still gives its own result."""
    matrices, pairs = torch.cat([cos, sin], -1).float().unflatten(-1, (8, 2, 2)), q.float().unflatten(-1, (8, 1, 2))
    return (matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]).reshape(q.shape).type_as(q)


def deepseeks(q, cos, sin):
    (passed, rotary), cos, sin = q.split([8, 8], -1), cos[..., :4], sin[..., :4]
    a, b = rotary[..., 0::2], rotary[..., 1::2]
    return torch.cat([passed, torch.cat([a * cos - b * sin, b * cos + a * sin], -1)], -1)


def widened_twice(q, cos, sin):
    """As ModernBERT does, on one of several packed tensors."""
    q, cos, sin = (each.transpose(-2, -3) for each in (torch.stack([q, -q], 2).unbind(2)[1], cos, sin))
    return (q.float() * cos + turned(q.float()) * sin).to(q.dtype).transpose(1, 2)


def after_two_tokens(q, cos, sin):
    return torch.cat([q[:, :2], halves(q[:, 2:], cos[2:], sin[2:])], 1)


def before_the_last_tokens(q, cos, sin):
    count = q.size(1) // 2
    first, rest = q.split([count, q.size(1) - count], 1)
    return torch.cat([halves(first, cos[:count], sin[:count]), rest], 1)


def written_back(q, cos, sin):
    count = q.size(1) // 3
    q[:, count:] = halves(q[:, count:], cos[count:], sin[count:])
    return q


def tokens_swapped(q, cos, sin):
    return torch.cat([halves(q[:, 2:], cos[2:], sin[2:]), q[:, :2]], 1)


def three_tables(q, cos, sin):
    (a, b), other = q.chunk(2, -1), sin[..., 8:]
    return torch.cat([a * cos[..., :8] - b * sin[..., :8], a * other + b * cos[..., :8]], -1)


def after(rotation):
    return lambda m, x, cos, sin: rotation(heads(m, x), cos, sin).flatten(2)


def alone(rotation):
    return lambda m, x, cos, sin: m.b(rotation(unnormalised(m, x), cos, sin).flatten(2))


def before(rotation):
    def body(m, x, cos, sin):
        return m.head_norm(rotation(unnormalised(m, x), cos, sin).transpose(1, 2)).transpose(1, 2).flatten(2)

    return body


ROTATIONS = {
    "matrices": (after(by_matrices), {ROTATION: 1}),
    "nanochat's, after the norm": (after(nanochats), {ROTATION: 1}),
    "ModernBERT's": (alone(widened_twice), {ALONE: 1}),
    "DeepSeek's": (alone(deepseeks), {ALONE: 1}),
    "before the norm": (before(halves), {FIRST: 1}),
    "skipping the first tokens": (after(after_two_tokens), {ROTATION: 1}),
    "written back": (after(written_back), {ROTATION: 1}),
    "skipping the last tokens": (alone(before_the_last_tokens), {ALONE: 1}),
    "skipping tokens before the norm": (before(after_two_tokens), {FIRST: 1}),
    "tokens that change places": (after(tokens_swapped), {ALONE: 1}),
}


@each_of(ROTATIONS)
@pytest.mark.sampled(3)
def test_rotations(kernel_device, name):
    report = check(*ROTATIONS[name], kernel_device)
    assert not any("rotation" in entry.note for entry in report.unfused), str(report)


@pytest.mark.parametrize("differentiates_twice", [False, True])
def test_an_infinity_in_a_token_that_skips_the_rotation_stays_where_it_is(kernel_device, differentiates_twice):
    def body(m, x, cos, sin):
        return after_two_tokens(x.view(3, -1, 2, 16), cos, sin).flatten(2)

    fused, stock, report = pair(body, kernel_device, layers=1)
    x, cos, sin = inputs(fused)
    x[:, 1, 3] = torch.inf
    found = []
    for model in (fused, stock):
        y = model.layers[0](leaf := x.clone().requires_grad_(), cos, sin)
        found.append((y, *torch.autograd.grad(y, leaf, x.clone().requires_grad_(), create_graph=differentiates_twice)))
    torch.testing.assert_close(*found, atol=0.04, rtol=0.02)
    assert fusions(report) == {ALONE: 1} and not any(each.isnan().any() for each in found[0])


def test_a_rotation_that_is_not_taken_is_in_the_report(kernel_device):
    report = check(after(three_tables), {}, kernel_device)
    assert str(report).count("rotation: it has other tables") == 1


def last_gated(m, x, cos, sin):
    return x + m.b(x.mean(1, keepdim=True)) * m.a(m.norm(x))


def last_gated_in_float32(m, x, cos, sin):
    gate = m.b(x).float()
    return (x.float() + m.a(m.norm(x)).float() * gate).type_as(x)


def sequence_first(m, x, cos, sin):
    stream = x.transpose(0, 1)
    total = stream + m.a(stream.contiguous())
    return (total + m.b(F.layer_norm(total, (32,)))).transpose(0, 1)


def transposed(m, x, cos, sin):
    """The view at its end needs the layout that stock gives."""
    stream = x.transpose(1, 2).contiguous().transpose(1, 2)
    for linear in (m.a, m.b):
        stream = stream + linear(F.layer_norm(stream, (32,)))
    return stream.transpose(1, 2).view(x.shape)


def mambas(m, x, cos, sin):
    return m.norm.weight * F.rms_norm(m.a(x).float() * F.silu(m.b(x).float()), (32,), eps=1e-5).to(x.dtype)


def factor_viewed(m, x, cos, sin):
    return m.norm(x) * (1 + m.a(x[:, 0]))[:, None, :] + m.b(x[:, 1])[:, None]


def table_and_embedding(m, x, cos, sin):
    table = torch.stack([m.a.bias, m.b.bias])
    shift, scale = (table + torch.stack([m.a(x), m.b(x)], 2).float()).unbind(2)
    return (F.layer_norm(x.float(), (32,)) * (1 + scale) + shift).type_as(x)


NEIGHBOURS = {
    "the last add": (last_gated, {LAST_GATED_ADD: 1, FORK: 1}),
    "the last add, in float32": (last_gated_in_float32, {LAST_GATED_ADD: 1, FORK: 1}),
    "a stream with the sequence first": (sequence_first, {LAYER: 1, ADD: 1}),
    "a transposed stream": (transposed, {LAYER: 1, "a transposed stream": 1, ADD: 1, FORK: 1}),
    "a gate before the norm": (lambda m, x, *_: m.norm(m.a(x) * F.silu(m.b(x))), {GATE: 1}),
    "exact GELU": (lambda m, x, *_: F.gelu(m.a(x)) * m.b(x), {"a gated activation, exact gelu": 1}),
    "Mamba's gate": (mambas, {RMS: 1, GATE: 1}),
    "a view of the factor": (factor_viewed, {MODULATION: 1}),
    "a modulation for each token": (
        table_and_embedding,
        {LAYER: 1, MODULATION: 1, "the sum that gives each token's modulation": 1},
    ),
    "squared ReLU": (lambda m, x, *_: F.relu(m.a(x)) ** 2, {"squared ReLU": 1}),
}


@each_of(NEIGHBOURS)
@pytest.mark.sampled(3)
def test_neighbours(kernel_device, name):
    check(*NEIGHBOURS[name], kernel_device)


def test_experts_whose_shares_are_read_from_a_tensor(kernel_device):
    """With the larger threshold, the first expert gets no token."""

    def body(m, x, cos, sin):
        total = x + m.a(x)
        rows = m.norm(total).flatten(0, 1)
        count = (x[..., 0] > cos.max()).sum()
        first, second = rows.split(torch.stack([count, len(rows) - count]).tolist())
        return total + torch.cat([m.a(first), m.b(second)]).view(x.shape)

    def runs(model, threshold):
        x, cos, sin = inputs(model)
        return model(x, cos * 0 + threshold, sin)

    fused, stock, report = pair(body, kernel_device)
    for threshold in (0, 100):
        assert_as_stock(fused, stock, runs, threshold)
    if torch.__version__ >= "2.9":  # before that, the block runs unfused
        assert fusions(report)[ADD] == 1 and report.share_fused == 1, str(report)


def test_second_derivatives(kernel_device):
    def body(m, x, cos, sin):
        h = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-3)
        q = F.rms_norm(nanochats(unnormalised(m, h), cos, sin), (16,)).flatten(2)
        return x + m.b.bias * F.relu(q).square()

    def slope(model, length):
        return torch.autograd.grad(run(model, length).square().sum(), model.first.weight, create_graph=True)[0]

    expected = {L2: 1, RMS: 1, FIRST: 1, FORK: 1, "squared ReLU": 1, LAST_GATED_ADD: 1}
    check(body, expected, kernel_device, torch.float32, slope)


def test_concatenated_norms_are_written_into_their_places_only_without_a_gradient(kernel_device):
    def body(m, x, cos, sin):
        total = x[:, 2:] + m.a(x[:, 2:])
        return torch.cat([m.norm(total), m.norm(m.b(x[:, :2]))], 1) * total.mean(1, keepdim=True)

    fused, stock, report = pair(body, kernel_device)
    assert_as_stock(fused, stock, run)
    assert JOINED not in fusions(report)
    with torch.no_grad():
        for length in (6, 9):
            close(run(fused, length), run(stock, length), rtol=0.02, atol=1e-3)
    assert fusions(report)[JOINED] == 2


def several_readers(m, x, cos, sin):
    h = m.norm(x)
    return x + m.a(h) * m.b(h.flatten(0, 1)).view(x.shape) * m.a(h).cos() * m.b(h).cos() / 2


def one_reader_in_float32(m, x, cos, sin):
    h = m.norm(x)
    return m.a(h) * h


def post_norm(m, x, cos, sin):
    """As in BERT: the input and the norm's result are each kept in float32, and cast for several layers."""
    h = F.layer_norm(x + m.a(x) * m.b(x) * m.a(x).cos(), (32,), m.norm.weight, m.a.bias)
    return F.layer_norm(h + m.b(h) * m.a(h), (32,), m.norm.weight, m.b.bias)


def more_readers_than_the_kernel_adds(m, x, cos, sin):
    h = m.norm(x)
    return h * sum(m.a(h).cos() for _ in range(7))


def a_shared_view(m, x, cos, sin):
    h = m.norm(x).flatten(0, 1)
    return (m.a(h) * h).view(x.shape)


UNDER_AUTOCAST = {
    "several readers": (several_readers, {NARROWED: 1, FORK: 1, LAST_ADD: 1}),
    "one reader in float32": (one_reader_in_float32, {NARROWED: 1}),
    "post-norm": (post_norm, {LAYER: 1, GATED_ADD: 2, NARROWED: 1, "one cast to 16 bits for several layers": 1}),
    "more readers than the kernel adds": (more_readers_than_the_kernel_adds, {NARROWED: 1}),
    "a view that is read in both dtypes": (a_shared_view, {}),
}


@each_of(UNDER_AUTOCAST)
def test_autocast(kernel_device, name):
    def runs(model, length):
        x, cos, sin = inputs(model, length)
        x = model.first(x)
        with torch.autocast(kernel_device, BF16):
            return model.layers[0](x, cos, sin).bfloat16()

    check(*UNDER_AUTOCAST[name], kernel_device, torch.float32, runs)


def test_a_post_norm_block_without_a_gradient_and_with_a_second_derivative(kernel_device):
    def result(model):
        x, cos, sin = inputs(model)
        x = model.first(x)
        with torch.autocast(kernel_device, BF16):
            return model.layers[0](x, cos, sin)

    def slope(model):
        return torch.autograd.grad(result(model).sin().sum(), model.first.weight, create_graph=True)[0].bfloat16()

    fused, stock, report = pair(post_norm, kernel_device, torch.float32)
    with torch.no_grad():
        assert_near(result(fused), result(stock), 0.004)
    assert fusions(report)[NARROWED] == 1
    found, wanted = (results(model, slope) for model in (fused, stock))
    assert_same_gradients(found, wanted, 0.05)


def test_the_gradients_of_several_readers_meet_in_float32(kernel_device):
    """In bfloat16 the first two would lose the third."""

    def body(m, x, cos, sin):
        h = m.norm(x)
        return torch.stack([m.a(h), m.a(h), m.a(h)])

    def gradient(model):
        x, cos, sin = inputs(model)
        with torch.autocast(kernel_device, BF16):
            y = model.layers[0](x.requires_grad_(), cos, sin)
        sizes = torch.tensor([1024, 1, -1024]).to(y).view(3, 1, 1, 1)
        return torch.autograd.grad(y, x, sizes * x.cos().to(y))[0]

    fused, stock, report = pair(body, kernel_device, torch.float32)
    close(gradient(fused), gradient(stock), rtol=1e-3, atol=1e-3)
    assert NARROWED in fusions(report)


def _tokens(model, length):
    like = next(model.parameters())
    return torch.randn(3, length, 64, generator=torch.Generator().manual_seed(1)).to(like).requires_grad_()


def _own(model):
    return model, lambda model, length: model(_tokens(model, length))


def _dit():
    return own.Diffusion(64, 16, 2), lambda model, length: model(x := _tokens(model, length), x[:, 0])


def _language(family, **config):
    return small_model(family, **config), lambda model, length: model(_ids(model, length), use_cache=False).logits


def _ids(model, length):
    return torch.arange(2 * length, device=model.device).view(2, length) * 7 % 93 + 3


def _vision(name, pixels):
    model = timm().create_model(name, depth=2, num_classes=0, embed_dim=64, num_heads=4, img_size=pixels)

    def runs(model, batch):
        images = torch.randn(batch, 3, pixels, pixels, generator=torch.Generator().manual_seed(1))
        with torch.autocast((device := model.patch_embed.proj.weight.device).type, BF16):
            return model(images.to(device)).bfloat16()

    return model, runs


_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
MODELS = {
    "nanochat's style": (lambda: _own(own.Nano(64, 16, 2, 12)), {RMS, FIRST, ADD, FORK, "squared ReLU"}),
    "gpt-fast's style": (lambda: _own(own.Fast(64, 16, 96, 2, 12)), {ALONE, ADD, FORK, SWIGLU}),
    "DiT": (_dit, {MODULATION, GATED_ADD, LAST_GATED_ADD, FORK}),
    "Llama 4": (lambda: _language("Llama4", intermediate_size_mlp=96, num_local_experts=2), {FIRST, ADD}),
    "DeepSeek-V3": (
        lambda: _language("DeepseekV3", **_EXPERTS, **_LATENT, num_key_value_heads=4, first_k_dense_replace=0),
        {ALONE, ADD},
    ),
    "Cohere": (lambda: _language("Cohere", use_qk_norm=True), {WRITTEN, ROTATION}),
    "EVA02": (lambda: _vision("eva02_large_patch14_224", 42), {ALONE, GATE, NARROWED, LAST_ADD}),
    "DINOv3": (lambda: _vision("vit_large_patch16_dinov3", 48), {ALONE, NARROWED, LAST_GATED_ADD}),
    "SigLIP": (lambda: _vision("vit_base_patch16_siglip_224", 48), {"a transposed stream", ADD, NARROWED}),
}


@each_of(MODELS)
@pytest.mark.sampled(5)
def test_models(kernel_device, name):
    make, expected = MODELS[name]
    stock, runs = make()
    fused = copy.deepcopy(uneven(stock, kernel_device, torch.float32 if NARROWED in expected else BF16))
    report = ours.patch(fused, fuse="always")
    assert_as_stock(fused, stock, runs, 6)
    assert expected <= set(fusions(report)) and report.share_fused == 1, str(report)


class OurFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return ours.rms_norm(x + self.linear(x), 64)


@pytest.mark.parametrize("layers", [1, 2])
def test_a_model_whose_only_norm_is_our_function(kernel_device, layers):
    stock, runs = _own(OurFunction() if layers == 1 else nn.Sequential(OurFunction(), nn.ReLU(), OurFunction()))
    fused = copy.deepcopy(uneven(stock, kernel_device))
    report = ours.patch(fused, fuse="always")
    assert_as_stock(fused, stock, runs, 6)
    assert fusions(report) == {ADD: 1} and f"{layers} × OurFunction" in str(report)


def test_a_model_with_no_norm_at_all_is_left_alone():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU()) for _ in range(2)))
    assert "No block was found" in str(ours.patch(model, fuse=True))
