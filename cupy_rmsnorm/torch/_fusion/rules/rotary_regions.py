"""Finding a rotation in any spelling: nodes that are linear in one tensor, and multiply it by tables."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node

from ..internals import example_of
from ..operations import NodeKind, argument, kind_of, name_of
from ..values import is_tensor, value
from ..walking import has_shape_of, is_cast, joined_axis, operand_pairs, sole_user, source_of, trail

_LINEAR_KINDS = (NodeKind.CAST, NodeKind.RESHAPE, NodeKind.PERMUTE, NodeKind.PART, NodeKind.JOIN, NodeKind.ARITHMETIC)
_OTHER_LINEAR_NAMES = ("view_as_complex", "view_as_real", "empty_like", "setitem")
_TURNING = ("neg", "sub", "view_as_complex")
_MOST_NODES = 48


class Skipped(NamedTuple):
    """Tokens that pass unrotated."""

    axis: int  # from the end
    leads: bool  # or else they come last
    rotated: Node  # the other tokens, before their rotation
    cuts: Sequence[Node]  # the nodes that take the two apart and put them together


class Region(NamedTuple):
    start: Node
    nodes: list[Node]  # after the start
    end: Node  # the start itself, if the rotated tokens are written back into it
    products: dict[Node, Node]  # each product with a table, and the table
    skipped: Skipped | None = None

    @property
    def tables(self) -> list[Node]:
        return list(dict.fromkeys(self.products.values()))

    @property
    def has_matrices(self) -> bool:
        """Whether it multiplies the two columns of 2 × 2 matrices, each by one element of a pair."""
        widths = [sorted(value(each).shape[-1:] for each in product.all_input_nodes) for product in self.products]
        return widths == [[(1,), (2,)]] * 2 and all(value(table).shape[-1] == 2 for table in self.tables)

    def has(self, *names: str) -> bool:
        return any(name_of(node) in names for node in self.nodes)


def rotation_from(start: Node) -> Region | None:
    """What may be a rotation of this tensor, or of all but its first or last tokens."""
    skipping = [*_joined_again(start), *_written_back(start)]
    return skipping[0] if skipping else _region_from(start)


def _region_from(start: Node) -> Region | None:
    """The nodes that could be a rotation of `start`.

    They end at the first node of the same shape through which every use of `start` passes.
    """
    inside, products = [start], dict[Node, Node]()
    while len(inside) < _MOST_NODES and (waiting := {user for each in inside for user in each.users} - {*inside}):
        still_read = [each for each in inside if not waiting.isdisjoint(each.users)]
        if len(still_read) == 1 and products and has_shape_of(still_read[0], start):
            casts = trail(still_read[0], is_cast)
            region = _without_negated_tables(Region(start, inside[1:] + casts[1:], casts[-1], products))
            return region if region.has(*_TURNING) or region.has_matrices else None
        node = min(waiting)
        tables = [each for each in node.all_input_nodes if each not in inside and is_tensor(each)]
        if not _is_linear(node, inside) or (tables and not operand_pairs(node, "mul")):
            return None
        inside.append(node)
        if tables:
            products[node] = tables[0]
    return None


def _is_linear(node: Node, inside: Sequence[Node]) -> bool:
    if name_of(node) in ("add", "sub") and is_tensor(node):
        return all(each in inside for each in node.args)  # a small constant would hide in the probe's rounding
    return kind_of(node) in _LINEAR_KINDS or name_of(node) in _OTHER_LINEAR_NAMES


def _without_negated_tables(region: Region) -> Region:
    """In `a * (-sin)` the minus sign is a part of the rotation, and the table is `sin`."""
    negated = [each for each in region.tables if name_of(each) == "neg" and source_of(each) in region.tables]
    products = {node: source_of(table) if table in negated else table for node, table in region.products.items()}
    return region._replace(nodes=[*negated, *region.nodes], products=products)


def _joined_again(start: Node) -> Iterator[Region]:
    """cat([x[:n], rotate(x[n:])]), or with the two the other way round, or cut by `split`"""
    if not (cut := _cut_by_split(start) or _cut_by_slices(start)):
        return
    axis, pieces, cuts = cut
    for number, piece in enumerate(pieces):
        region, join = _region_from(piece), sole_user(pieces[1 - number])
        if not (region and join and join is sole_user(region.end) and joined_axis(join) == axis):
            continue
        if list(join.args[0]) == [region.end if each is piece else each for each in pieces]:  # type: ignore[arg-type]
            casts, skipped = trail(join, is_cast), Skipped(axis, number == 1, piece, cuts)
            yield Region(start, [*cuts, *region.nodes, *casts], casts[-1], region.products, skipped)


class _Cut(NamedTuple):
    """A tensor in two pieces, along an axis other than the last."""

    axis: int  # from the end
    pieces: list[Node]  # in their order
    nodes: list[Node]  # all that do the cutting


def _cut_by_split(x: Node) -> _Cut | None:
    """head, tail = x.split(...), where nothing else reads x"""
    split, rank = sole_user(x), len(value(x).shape)
    if split is None or name_of(split) not in ("split", "split_with_sizes") or len(example_of(split)) != 2:
        return None
    axis = argument(split, 2, "dim", 0)
    if not isinstance(axis, int) or axis % rank == rank - 1:
        return None
    heads, tails = ([item for item in split.users if item.args[1:] == (number,)] for number in (0, 1))
    if not (len(heads) == len(tails) == 1 and len(split.users) == 2):
        return None
    return _Cut(axis % rank - rank, [*heads, *tails], [split, *heads, *tails])


def _cut_by_slices(x: Node) -> _Cut | None:
    """x[:n] and x[n:], where nothing else reads x"""
    if [name_of(user) for user in x.users] != ["getitem", "getitem"]:
        return None
    for pieces in itertools.permutations(x.users):
        head, tail = (_Slice.of(each, x) for each in pieces)
        if head and tail and head.is_completed_by(tail):
            return _Cut(head.axis, [*pieces], [*pieces])
    return None


def _written_back(start: Node) -> Iterator[Region]:
    """x[n:] = rotate(x[n:]), before anything else reads x"""
    users = sorted(start.users)
    if [*map(name_of, users[:2])] != ["getitem", "setitem"] or users[0].args != users[1].args[:2]:
        return
    piece, write = users[:2]
    cut, region = _Slice.of(piece, start), _region_from(piece)
    if cut and region and None in (cut.start, cut.stop) and write.args[2] is region.end and sole_user(region.end):
        skipped = Skipped(cut.axis, cut.stop is None, piece, [piece, write])
        yield Region(start, [piece, *region.nodes, write], start, region.products, skipped)


class _Slice(NamedTuple):
    """A run along one axis, other than the last."""

    axis: int  # from the end
    start: object  # None, an int, or a node that gives one
    stop: object

    @classmethod
    def of(cls, node: Node, x: Node) -> "_Slice | None":
        indexed, index = node.args[:2]
        items: list[object] = list(index) if isinstance(index, tuple) else [index]
        rank = len(value(x).shape)
        if Ellipsis in items:
            at = items.index(Ellipsis)
            items[at : at + 1] = [slice(None)] * (rank + 1 - len(items))
        cuts = [(axis - rank, item) for axis, item in enumerate(items) if item != slice(None)]
        if indexed is not x or len(cuts) != 1:
            return None
        axis, run = cuts[0]
        if not isinstance(run, slice) or run.step not in (None, 1) or axis == -1:
            return None
        return cls(axis, run.start or None, run.stop)

    def is_completed_by(self, tail: "_Slice") -> bool:
        """Whether this is [:n] and the other is [n:], along the same axis."""
        they_meet = self.stop is not None and self.stop == tail.start
        return self.axis == tail.axis and self.start is None and they_meet and tail.stop is None
