"""A residual stream whose rows do not lie together, as a patch embedding leaves it when there is no class token.

Each LayerNorm makes a contiguous copy of it. So the block works on its first copy, and transposes back what it returns.
"""

import functools
from collections.abc import Iterator, Sequence

from torch.fx import Node, Proxy

from .. import calls
from ..operations import name_of
from ..rewrite import Rewrite
from ..site import proxy, site_normalising
from ..values import is_fixed, is_tensor, place_of, value
from ..walking import has_shape_of, operand_pairs, source_of
from .residual import summed_like

_WHAT = "a transposed stream"


def add_to_transposed_stream(add: Node) -> Iterator[Rewrite]:
    """copy = stream.contiguous(); total = stream + x; norm(total.contiguous())
    ->   copy = stream.contiguous(); straight = copy + x; total = transposed(straight); norm(straight)

    The next add finds `straight` again, and then nothing reads this total.
    """
    if not (value(add).is_transposed and is_fixed(add, -1)):
        return
    for stream, branch in operand_pairs(add, "add"):
        if not (is_tensor(stream) and is_tensor(branch) and has_shape_of(stream, add)):
            continue
        copies = [user for user in add.users if _is_norms_copy(user)]
        if stream.target is calls.summed and len(stream.kwargs) == 1:
            straight, link = source_of(stream), stream
        elif earlier := [user for user in stream.users if user < add and _is_norms_copy(user)]:
            straight = link = earlier[0]
        else:
            continue
        build = functools.partial(_straight_sum, add, straight, branch, copies[:1])
        yield Rewrite(_WHAT, place_of(add), [link, add, *copies[:1]], [add, *copies[:1]], build).noted(_WHAT)


def _is_norms_copy(node: Node) -> bool:
    return name_of(node) == "contiguous" and is_tensor(node) and site_normalising(node) is not None


def _straight_sum(add: Node, straight: Node, branch: Node, copies: Sequence[Node]) -> list[Proxy]:
    total = proxy(straight) + proxy(branch)
    return [*summed_like(add, x=total.node), *[total for _ in copies]]


def transposing_copy(node: Node) -> Iterator[Rewrite]:
    """norm(stream.contiguous())   ->   norm(summed(stream)), which copies by tiles"""
    if _is_norms_copy(node) and is_tensor(x := source_of(node)) and value(x).is_transposed and is_fixed(node, -1):
        yield Rewrite(_WHAT, place_of(node), [node], [node], functools.partial(summed_like, node, x=x))
