"""Blocks with state: afterwards a cache holds what stock would have left in it."""

import copy
import dataclasses
import types

import pytest
import torch
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours

from ...support.fusing import ADD, GRAPHS_WITH_A_CACHE, assert_as_stock, fusions, inputs, needs_fusing, pair, uneven
from ...support.models import small_model

transformers = pytest.importorskip("transformers")
pytestmark = needs_fusing
thorough = pytest.mark.thorough


def twins(family, device, **config):
    stock = uneven(small_model(family, **config), device, torch.float32).eval()
    fused = copy.deepcopy(stock)
    return fused, stock, ours.patch(fused, fuse="always")


def assert_same_state(found, wanted):
    """Of two caches, or of anything that they hold."""
    assert type(found) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        close(found, wanted, rtol=1e-3, atol=1e-3)
        assert found.stride() == wanted.stride()
        assert vars(found) == vars(wanted)  # a static cache marks its tensors for torch.compile
    elif isinstance(wanted, (list, tuple)):
        for each in zip(found, wanted, strict=True):
            assert_same_state(*each)
    elif isinstance(wanted, dict):
        assert_same_state(sorted(found.items()), sorted(wanted.items()))
    elif type(wanted).__module__.startswith("transformers"):
        assert_same_state(vars(found), vars(wanted))
    else:
        assert found == wanted


def assert_generates_as_stock(fused, stock, make_settings=dict, batch=2):
    tokens = torch.arange(5 * batch, device=stock.device).view(batch, 5) * 7 % 90 + 3
    mask = torch.ones_like(tokens)
    mask[0, :2] = batch == 1
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    found, wanted = (
        model.generate(tokens, attention_mask=mask, do_sample=False, **settings, **make_settings())
        for model in (fused, stock)
    )
    assert_same_state((found.sequences, found.logits), (wanted.sequences, wanted.logits))
    assert_same_state(found.past_key_values, wanted.past_key_values)


def test_a_call_that_raises_adds_no_layer_to_an_empty_cache(kernel_device):
    """A cache without a config grows as it is updated. Its length would otherwise count a layer with nothing in it."""
    fused, stock, _ = twins("Llama", kernel_device)
    for model in (fused, stock):
        cache, wrong_width = transformers.DynamicCache(), torch.ones(1, 2, 5, device=kernel_device)
        with pytest.raises(RuntimeError):
            model.model.layers[0](wrong_width, past_key_values=cache)
        assert len(cache.layers) == 0


LAYERS = {"num_hidden_layers": 4}
SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"] * 2, **LAYERS}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
STATIC = {"cache_implementation": "static", "disable_compile": True}
# The family, its config, generate's settings, and the most graphs.
CACHES = {
    "dynamic": ("Qwen3", LAYERS, dict, 2),
    "sliding": ("Gemma3", SLIDING, dict, 6),
    "static": ("Llama", LAYERS, STATIC.copy, 2),
    "without a config": ("Llama", LAYERS, lambda: {"past_key_values": transformers.DynamicCache()}, 3),
    "beams": ("Llama", LAYERS, lambda: {"num_beams": 2}, 2),
    "static and sliding": ("Gemma3", SLIDING, STATIC.copy, 6),
    "encoder and decoder": ("T5", {}, dict, 8),
    "linear attention": ("Qwen3Next", LINEAR, dict, 4),
}
QUICK = ("dynamic", "static", "encoder and decoder")


@pytest.mark.parametrize("name", [name if name in QUICK else pytest.param(name, marks=thorough) for name in CACHES])
def test_generate(kernel_device, graphs, name):
    family, config, make_settings, most_graphs = CACHES[name]
    fused, stock, report = twins(family, kernel_device, **config)
    assert_generates_as_stock(fused, stock, make_settings)
    assert report.share_fused == 1 and len(graphs) <= most_graphs * GRAPHS_WITH_A_CACHE, str(report)


def test_training_with_the_default_arguments(kernel_device, graphs):
    fused, stock, report = twins("Qwen3", kernel_device, **LAYERS)
    for length in (5, 8):
        tokens = torch.arange(2 * length, device=kernel_device).view(2, length)
        assert_as_stock(fused, stock, lambda model: model.train()(tokens, labels=tokens).logits)  # noqa: B023
    assert report.share_fused == 1 and len(graphs) <= GRAPHS_WITH_A_CACHE
    assert len(graphs[0].find_nodes(op="call_function", target=torch.clone)) == 2  # the keys and the values
    assert_same_state(*(model(tokens).past_key_values for model in (fused, stock)))


class OwnCache(transformers.DynamicCache):
    pass


class OwnLayer(transformers.cache_utils.DynamicLayer):
    pass


def offloaded(config):
    cache = transformers.DynamicCache(config=config)
    vars(cache).update(offloading=True, only_non_sliding=False, prefetch_stream=None)
    cache.update = lambda keys, values, index, *_, **__: cache.layers[index].update(keys, values)
    return cache


def with_own_layers(config):
    cache = transformers.DynamicCache(config=config)
    cache.layers = [OwnLayer() for _ in cache.layers]
    return cache


@pytest.mark.parametrize(
    ("make", "reason"),
    [(lambda config: OwnCache(config=config), "a OwnCache"), (offloaded, "offloaded"), (with_own_layers, "a OwnLayer")],
)
@torch.no_grad()
def test_a_cache_that_cannot_be_served(kernel_device, graphs, make, reason):
    fused, stock, report = twins("Llama", kernel_device)
    tokens = torch.arange(6, device=kernel_device).view(2, 3)
    found, wanted = (model(tokens, past_key_values=make(model.config)) for model in (fused, stock))
    assert_same_state(
        [found.logits, found.past_key_values.layers[1].keys], [wanted.logits, wanted.past_key_values.layers[1].keys]
    )
    assert not graphs and reason in str(report)


@torch.no_grad()
def test_a_block_that_reads_another_layers_entry_or_sets_an_attribute(kernel_device):
    def body(m, x, cache, reads_first):
        keys, _ = cache.update(x[:, None], x[:, None], m.layer_idx)
        cache.last_layer = m.layer_idx
        return m.norm(x + (cache.layers[0].keys if reads_first else keys).sum(1))

    fused, stock, report = pair(body, kernel_device, torch.float32, layers=3)
    for reads_first, share in ((False, 1), (True, 4 / 6)):
        found = []
        for model in (fused, stock):
            for number, layer in enumerate(model.layers):
                layer.layer_idx = number
            found.append((model(inputs(model)[0], cache := transformers.DynamicCache(), reads_first), cache))
        assert_same_state(*found)
        assert report.share_fused == share, str(report)
    assert "another layer" in str(report)


@dataclasses.dataclass(frozen=True)
class Frozen:
    factor: torch.Tensor


@torch.no_grad()
def test_arguments_that_are_read_and_a_dict_that_layers_share(kernel_device):
    def body(m, x, settings, shared):
        y = m.norm(x * settings.factor + shared.get("keys", x))
        shared["keys"] = m.a(y)
        return y

    fused, stock, report = pair(body, kernel_device, torch.float32, layers=3)
    x, factor = inputs(fused)[0], torch.rand(32, device=kernel_device)
    assert_same_state(*[(model(x, Frozen(factor), shared := {}), shared) for model in (fused, stock)])
    assert report.share_fused == 1 and ADD in " ".join(fusions(report)).replace("gated ", "")
    assert_same_state(*[model(x, types.SimpleNamespace(factor=factor), {}) for model in (fused, stock)])
    assert report.share_fused == 0.5 and "a SimpleNamespace, which may hold state" in str(report)
