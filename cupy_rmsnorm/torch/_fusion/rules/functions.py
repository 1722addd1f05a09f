"""Norms that are calls of torch's own functions."""

import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node, Proxy

from ...._spec.options import Options, Rounding
from ..operations import argument, has_running_statistics, name_of
from ..rewrite import Rewrite, Rows
from ..site import NormCall
from ..values import insert_method, is_fixed, is_tensor, place_of, value
from ..walking import is_cast, is_number, other_operand, sole_user, trail, unwidened

# The arguments of each, after the input and the shape.
_ARGUMENTS = {"rms_norm": ("weight", "eps"), "layer_norm": ("weight", "bias", "eps")}
# Where each of these takes its arguments.
_GROUPED_ARGUMENTS = {
    "group_norm": {"weight": 2, "bias": 3, "eps": 4},
    "instance_norm": {"weight": 3, "bias": 4, "eps": 7},
}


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


def group_norm_function(node: Node) -> Iterator[Rewrite]:
    """F.group_norm(x, groups, weight, bias)           ->   norm(x, weight, bias, groups=groups)
    F.instance_norm(x, weight=weight, bias=bias)   ->   norm(x, weight, bias, groups=channels)
    """
    name = name_of(node)
    x = argument(node, 0, "input") if name in _GROUPED_ARGUMENTS else None
    if not (is_tensor(x) and len(value(x).shape) >= 2 and is_fixed(x, 1)):
        return
    if name == "instance_norm" and (has_running_statistics(node) or not argument(node, 5, "use_input_stats", True)):
        return
    groups = argument(node, 1, "num_groups") if name == "group_norm" else value(x).shape[1]
    given = {each: argument(node, position, each) for each, position in _GROUPED_ARGUMENTS[name].items()}
    eps = 1e-5 if given["eps"] is None else given["eps"]
    tensors = {"x": x} | {each: given[each] for each in ("weight", "bias") if given[each] is not None}
    if type(groups) is int and is_number(eps) and eps >= 0 and all(map(is_tensor, tensors.values())):
        options = Options(axis=(1,), groups=groups, eps=float(eps), centered=True)
        call = NormCall(options, tensors, value(x).shape, place_of(node)).giving(node)  # type: ignore[arg-type]
        build = functools.partial(emitted, call)
        yield Rewrite(f"F.{name}", call.place, [node], [node], build, rounds_less=True).noted(f"a call of F.{name}")


def normalize_function(node: Node) -> Iterator[Rewrite]:
    """F.normalize(x) * sqrt(width)   ->   norm(x, clamp=True)
    F.normalize(x)                 ->   norm(x, clamp=True, sums_squares=True)

    A cast may come before it, and casts after it.
    """
    given = argument(node, 0, "input") if name_of(node) == "normalize" else None
    if not (is_tensor(given) and is_number(argument(node, 1, "p", 2), 2) and argument(node, 4, "out") is None):
        return
    axis, eps, rank = argument(node, 2, "dim", 1), argument(node, 3, "eps", 1e-12), len(value(given).shape)
    if not (type(axis) is int and rank and is_fixed(given, axis) and is_number(eps) and eps >= 0):
        return
    (x, widening), casts, axes = unwidened(given), trail(node, is_cast), (axis % rank - rank,)
    is_narrow = value(node).dtype.itemsize == 2
    options = Options(axis=axes, eps=float(eps), clamp=True, rounds_length=is_narrow)

    def rewrite(old: list[Node], options: Options) -> Rewrite:
        call = NormCall(options, {"x": x}, value(x).shape, place_of(node)).giving(old[-1])
        build, rows = functools.partial(emitted, call), Rows(x, axes, eps / value(x).shape[axis] ** 0.5)
        return Rewrite("F.normalize", call.place, [*widening, *old], old[-1:], build, rows=rows)

    product = sole_user(casts[-1])
    factor = other_operand(product, "mul", casts[-1])
    if product and is_number(factor) and math.isclose(factor, value(x).shape[axis] ** 0.5, rel_tol=1e-12):
        scaled = options._replace(rounds_unit_vector=value(casts[-1]).dtype.itemsize == 2)
        yield rewrite([*casts, product], scaled).noted("a call of F.normalize, scaled to an RMSNorm")
    as_l2 = options._replace(sums_squares=True)
    yield rewrite(casts, as_l2).noted("a call of F.normalize")
    if len(casts) > 1:  # if the casts cannot be taken in, the call alone may be
        yield rewrite([node], as_l2).noted("a call of F.normalize")


def _values_of_eps(name: str, eps: object, dtype: torch.dtype) -> list[float]:
    """The default of `F.rms_norm` depends on torch's version and on the device."""
    if eps is not None:
        return [float(eps)] if is_number(eps) and eps >= 0 else []
    if name == "layer_norm":
        return [1e-5]
    return list(dict.fromkeys(torch.finfo(each).eps for each in (torch.promote_types(dtype, torch.float32), dtype)))


def emitted(call: NormCall) -> list[Proxy]:
    return [call.emit()[0]]
