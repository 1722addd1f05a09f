"""One launch norms and rotates a token's heads and writes the cache, with the bits of the separate calls."""

import pytest
import torch

from ...support import cached_heads
from ...support.launches import launches


@pytest.mark.parametrize(
    ("given", "is_one_launch"),
    [
        ({"rounding": "before_weight"}, True),
        ({"batch": 1, "heads": (4, 1), "width": 256, "weight_offset": 1.0}, True),
        ({"width": 80, "dtype": torch.float32, "centered": True, "interleaved": True}, True),
        ({"width": 20}, False),  # its heads are misaligned
    ],
    ids=str,
)
def test_the_queries_and_both_caches(kernel_device, given, is_one_launch):
    with launches() as launched:
        found, wanted = cached_heads.call(kernel_device, **given)
    assert (launched[2:] == ["cached_heads"]) == is_one_launch
    assert all(torch.equal(*pair) for pair in zip(found, wanted, strict=True))
