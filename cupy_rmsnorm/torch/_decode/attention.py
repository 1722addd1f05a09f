"""Attention for one new token, by torch's kernels, over a cache whose spare places are masked."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from . import internals
from .step import running


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """`F.scaled_dot_product_attention` with grouped heads, for a mask of the shape (batch, 1, 1, keys).

    With a mask, SDPA reads every place of the cache and gives each head one block. Where each row sees one run of keys,
    flash attention reads only those, and splits a long run among many blocks.
    """
    batch, key_heads, _, width = key.shape
    shape = (*query.shape[:-1], value.shape[-1])
    queries = query.reshape(batch, key_heads, -1, width)  # those that share a head's keys are its rows
    if _is_one_run(mask) and _suits_flash(queries, key, value):
        step = running.step
        assert step is not None
        known_as = mask.data_ptr(), batch, key_heads
        if known_as not in step.shared:
            step.shared[known_as] = _runs_of(mask, batch, key_heads)
        return _over_runs(queries, key, value, step.shared[known_as], scale).reshape(shape)
    return F.scaled_dot_product_attention(queries, key, value, mask, scale=scale).reshape(shape)


def _is_one_run(mask: Tensor) -> bool:
    """Whether it is a view of the whole of a mask that the step has seen to be so."""
    known = [each.tensor for each in running.step.masks if each.is_one_run] if running.step else []
    return any(each is not None and _place_of(each) == _place_of(mask) for each in known)


def _place_of(mask: Tensor) -> tuple[object, ...]:
    return mask.data_ptr(), mask.dtype, mask.shape, mask.stride(0) if len(mask) > 1 else 0, mask.stride(-1)


def _suits_flash(queries: Tensor, key: Tensor, value: Tensor) -> bool:
    is_dense = key.shape == value.shape and key.is_contiguous() and value.is_contiguous() and key.shape[-1] % 8 == 0
    is_allowed = is_dense and internals.allows_flash_attention(queries, key, value)
    return is_allowed and _flash_agrees(key.device, key.dtype)


@functools.cache
def _flash_agrees(device: torch.device, dtype: torch.dtype) -> bool:
    """The operator is private, so it is tried once against SDPA: on runs that start and end inside their rows."""
    numbers = torch.arange(2 * 2 * 320 * 64, device=device).view(2, 2, 320, 64).float()
    queries, key, value = (
        numbers[:, :, :2].cos().to(dtype),
        (numbers * 0.7).sin().to(dtype),
        numbers.sqrt().cos().to(dtype),
    )
    places = torch.arange(320, device=device)
    mask = torch.stack([(places >= 7) & (places < 300), (places >= 290) & (places < 300)]).view(2, 1, 1, 320)
    found = _over_runs(queries, key, value, _runs_of(mask, batch=2, key_heads=2), scale=0.1)
    scores = (queries.float() @ key.float().mT * 0.1).masked_fill(~mask, -torch.inf)
    return torch.allclose(found.float(), (scores.softmax(-1) @ value.float()).float(), rtol=0.02, atol=0.01)


def _runs_of(mask: Tensor, batch: int, key_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each row, as flash attention takes them: where its query is, where its keys start, and how many they are."""
    sees = mask[:, 0, 0].expand(batch, -1).to(torch.int32)
    rows = torch.arange(batch + 1, dtype=torch.int32, device=mask.device)
    starts = rows * (key_heads * mask.shape[-1])
    starts[:batch].add_(sees.argmax(-1))
    return rows, starts, sees.sum(-1, dtype=torch.int32)


def _over_runs(
    queries: Tensor, key: Tensor, value: Tensor, runs: tuple[Tensor, Tensor, Tensor], scale: float | None
) -> Tensor:
    """Flash attention takes one list of tokens for all rows. The strides lead from a row's first head to the others."""
    batch, key_heads, places, width = key.shape
    shape, strides = ((batch - 1) * key_heads * places + places, key_heads, width), (width, places * width, 1)
    keys, values = key.as_strided(shape, strides), value.as_strided(shape, strides)
    flat_queries = queries.reshape(batch, -1, width).contiguous()
    return internals.flash_attention(flat_queries, keys, values, *runs, places, scale).reshape(queries.shape)
