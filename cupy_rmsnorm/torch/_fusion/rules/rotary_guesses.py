"""Which rotation a region may be. The kinds of its nodes suggest the order of the guesses, and the probe decides."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from ..rewrite import RewriteRefused
from ..site import proxy
from ..values import is_fixed, value
from ..walking import joined_axis, source_of
from .rotary_regions import Region

Tables = tuple[Any, Any]  # proxies of the cosines and the sines
_PAIRING = ("stack", "view_as_complex", "setitem")  # seldom needed but to interleave


class Guess(NamedTuple):
    given: Sequence[Node]  # the model's tables
    converted: Callable[..., Tables]  # makes the kernels' of them
    rows: tuple[int, ...]  # the shape of the kernels' tables, without their last axis
    cols: int
    interleaved: bool
    regroups: bool = False  # it reads neighbouring pairs, and writes them half a head apart

    def tables(self, region: Region) -> Tables:
        """For every token of the region's start, but not yet for one that skips the rotation."""
        return self.converted(*(_as_multiplied(region, table) for table in self.given))


def guesses(region: Region) -> Iterator[Guess]:
    """The rotations that the region may be, the likeliest first. Raises RewriteRefused if there can be none."""
    tables = region.tables
    first, count = value(tables[0]), 1 if value(tables[0]).dtype.is_complex else 2
    if len(tables) != count or not all(value(each).shape for each in (region.start, *tables)):
        raise RewriteRefused("it has other tables than one of cosines and one of sines")
    if not all(is_fixed(each, -1) for each in (region.start, *tables)):
        raise RewriteRefused("its width can change from call to call")
    if any(value(each).shape != first.shape for each in tables):
        raise RewriteRefused("its tables differ in shape")
    if _passes_first_columns(region):
        raise RewriteRefused("it rotates the last columns of each head, and not the first")
    if region.has_matrices:
        for order in itertools.permutations(tables) if len(first.shape) > 1 else ():
            yield Guess(order, _of_matrices, first.shape[:-2], 2 * first.shape[-2], interleaved=True)
        return
    has_entry_per_column = len(region.products) == len(tables) == 2
    cols = first.shape[-1] if has_entry_per_column else 2 * first.shape[-1]
    for interleaved, regroups in _pairings(region):
        for converted in (_of_complex,) if count == 1 else (_as_given, _backwards):
            for order in itertools.permutations(tables):
                yield Guess(order, converted, first.shape[:-1], cols, interleaved, regroups)


def _pairings(region: Region) -> list[tuple[bool, bool]]:
    """Whether pairs are neighbours, and whether they are regrouped first."""
    halves, neighbours, regrouped = (False, False), (True, False), (False, True)
    if region.has(*_PAIRING):
        return [neighbours, halves]
    return [regrouped, halves, neighbours] if any(map(_takes_every_second, region.nodes)) else [halves, neighbours]


def _takes_every_second(node: Node) -> bool:
    index = node.args[-1] if node.args else None
    return isinstance(index, tuple) and any(isinstance(each, slice) and each.step == 2 for each in index)


def _passes_first_columns(region: Region) -> bool:
    """Whether the first columns pass unrotated. Such a rotation is found from the slice that it rotates."""
    turned = set(region.products)
    for node in region.nodes:
        if not turned.isdisjoint(node.all_input_nodes):
            if joined_axis(node) == -1 and source_of(node) not in turned:
                return True
            turned.add(node)
    return False


def _as_multiplied(region: Region, table: Node) -> Any:
    """The kernels round a product to its operands' promoted dtype. If the model widens x, we widen the table."""
    product = value(next(iter(region.products))).dtype
    is_widened = torch.promote_types(value(table).dtype, value(region.start).dtype) != product
    return proxy(table).to(product) if is_widened else proxy(table)


def _as_given(cos: Any, sin: Any) -> Tables:
    return cos, sin


def _backwards(cos: Any, sin: Any) -> Tables:
    return cos, -sin


def _of_complex(table: Any) -> Tables:
    pairs = torch.view_as_real(table.resolve_conj())
    return pairs[..., 0], pairs[..., 1]


def _of_matrices(left: Any, right: Any) -> Tables:
    """Tables for 2 × 2 matrices: the diagonal stands for the cosines, and the other two entries for the sines."""
    cos, sin = torch.stack([left[..., 0], right[..., 1]], -1), torch.stack([-right[..., 0], left[..., 1]], -1)
    return cos.flatten(-2), sin.flatten(-2)


def padded(tables: Tables, region: Region, guess: Guess, tokens: Any) -> Tables:
    """The tables with a row for all `tokens`. An infinite sine tells the kernel to leave that token unrotated."""
    assert region.skipped
    axis, (cos, sin) = region.skipped.axis, tables
    if len(guess.rows) < -axis - 1 or guess.rows[axis + 1] != value(region.skipped.rotated).shape[axis]:
        raise RewriteRefused("its tables do not have a row for each token")
    skipped = tokens - cos.size(axis)
    widths = (0, 0) * (-axis - 1) + ((skipped, 0) if region.skipped.leads else (0, skipped))
    return F.pad(cos, widths, value=1.0), F.pad(sin, widths, value=torch.inf)
