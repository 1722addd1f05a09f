"""With any release of transformers, a patched model gives stock's results, and the report says what it could not do."""

import copy

import pytest
import torch
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours

from ...support.fusing import assert_as_stock, needs_fusing, uneven
from ...support.models import small_model

transformers = pytest.importorskip("transformers")
pytestmark = needs_fusing
SERVES_CACHES = tuple(map(int, transformers.__version__.split(".")[:2])) >= (4, 57)


def twins(device, **options):
    stock = uneven(small_model("Llama"), device, torch.float32)
    report = ours.patch(patched := copy.deepcopy(stock), **options)
    return patched, stock, report, torch.arange(12, device=device).view(2, 6) + 3


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_training_step(kernel_device, use_cache):
    fused, stock, report, tokens = twins(kernel_device, fuse="always")
    assert_as_stock(fused, stock, lambda model: model(tokens, use_cache=use_cache).logits)
    is_fused = SERVES_CACHES or not use_cache
    assert report.share_fused == is_fused and (is_fused or "transformers 4.57" in str(report)), str(report)


@pytest.mark.parametrize("passes_a_cache", [False, True])
def test_generate(kernel_device, passes_a_cache):
    fused, stock, report, tokens = twins(kernel_device, fuse="always", cuda_graphs=True)
    settings = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found, wanted = (
        model.generate(tokens, **settings, past_key_values=transformers.DynamicCache() if passes_a_cache else None)
        for model in (fused, stock)
    )
    close(found.logits, wanted.logits, rtol=1e-4, atol=1e-4)
    assert report.share_fused == SERVES_CACHES and "decoding steps were replayed" in str(report), str(report)
