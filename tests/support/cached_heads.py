"""A new token's heads through `cache_heads`, beside the four separate calls that it stands for."""

import torch

from cupy_rmsnorm._spec.options import Options
from cupy_rmsnorm.torch._dispatch.cached_heads import cache_heads
from cupy_rmsnorm.torch._dispatch.norm import NormSettings
from cupy_rmsnorm.torch._dispatch.route import normalize

PLACES, PLACE = 6, 4


def call(device, batch=3, heads=(5, 2), width=64, dtype=torch.bfloat16, **options):
    """The queries and the two caches: from the one call, and from the separate ones."""

    def draw(*shape):
        return torch.randn(shape).to(device, dtype)

    packed = draw(batch, 1, heads[0] + 2 * heads[1], width).transpose(1, 2)
    q, k, v = packed.split([*heads, heads[1]], dim=1)
    tables = {"cos": draw(batch, 1, 1, width), "sin": draw(batch, 1, 1, width)}
    queries, keys = ({"x": x, "weight": draw(width), **tables} for x in (q, k))
    norm = NormSettings((width,), Options(eps=1e-6, stepwise=True, **options).text)
    caches = [draw(batch, heads[1], PLACES, width) for _ in range(2)]

    wanted = [normalize(norm, **queries)[0], *(each.clone() for each in caches)]
    wanted[1][:, :, PLACE], wanted[2][:, :, PLACE] = normalize(norm, **keys)[0][:, :, 0], v[:, :, 0]
    cache = {"key_cache": caches[0], "value_cache": caches[1], "cache_place": torch.tensor([PLACE], device=device)}
    return [cache_heads(norm, queries, keys, v, cache), *caches], wanted
