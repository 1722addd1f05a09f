"""Norms that are calls of torch's own functions."""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node, Proxy

from ...._spec.options import Options, Rounding
from ..operations import argument, name_of
from ..rewrite import Rewrite, Rows
from ..site import NormCall
from ..values import insert_method, is_fixed, is_tensor, place_of, value
from ..walking import is_number

# The arguments of each, after the input and the shape.
_ARGUMENTS = {"rms_norm": ("weight", "eps"), "layer_norm": ("weight", "bias", "eps")}


def copy_transposed_inputs(graph: Graph) -> None:
    """`F.layer_norm` makes its input contiguous. The rules for a transposed stream look for that copy."""
    for node in list(graph.nodes):
        x = argument(node, 0, "input") if name_of(node) == "layer_norm" else None
        if is_tensor(x) and is_tensor(node) and value(x).is_transposed:
            insert_method(x, "contiguous", before=node)


def norm_function(node: Node) -> Iterator[Rewrite]:
    """F.rms_norm(x, shape, weight)           ->   norm(x, weight)
    F.layer_norm(x, shape, weight, bias)   ->   norm(x, weight, bias, centered=True)
    """
    if (name := name_of(node)) not in _ARGUMENTS:
        return
    x, shape = argument(node, 0, "input"), argument(node, 1, "normalized_shape")
    given = {each: argument(node, position, each) for position, each in enumerate(_ARGUMENTS[name], 2)}
    eps = given.pop("eps")
    tensors = {"x": x} | {each: tensor for each, tensor in given.items() if tensor is not None}
    if not (is_tensor(x) and isinstance(shape, (list, tuple)) and all(map(is_tensor, tensors.values()))):
        return
    axes = tuple(range(-len(shape), 0))
    if not all(is_fixed(x, axis) for axis in axes):
        return
    roundings: list[Rounding] = ["once", "before_weight"] if "weight" in tensors else ["once"]
    for each, rounding in itertools.product(_values_of_eps(name, eps, value(x).dtype), roundings):
        options = Options(axis=axes, eps=each, centered=name == "layer_norm", rounding=rounding)
        call = NormCall(options, tensors, value(x).shape, place_of(node)).giving(node)  # type: ignore[arg-type]
        build, rows = functools.partial(emitted, call), Rows(x, axes, each**0.5)
        yield Rewrite(f"F.{name}", call.place, [node], [node], build, rows=rows).noted(f"a call of F.{name}")


def _values_of_eps(name: str, eps: object, dtype: torch.dtype) -> list[float]:
    """The default of `F.rms_norm` depends on torch's version and on the device."""
    if eps is not None:
        return [float(eps)] if is_number(eps) and eps >= 0 else []
    if name == "layer_norm":
        return [1e-5]
    return list(dict.fromkeys(torch.finfo(each).eps for each in (torch.promote_types(dtype, torch.float32), dtype)))


def emitted(call: NormCall) -> list[Proxy]:
    return [call.emit()[0]]
