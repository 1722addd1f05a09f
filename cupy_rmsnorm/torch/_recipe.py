"""What a recognised module computes, as plain values that pickle, and how to run that."""

from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch import Tensor

Normalize = Callable[[Any, tuple[Any, ...], tuple[Any, ...]], Any]


class Recipe(TypedDict):
    """Patched modules pickle this, so a new key needs a default wherever it is read."""

    weight: str | None  # attribute names
    bias: str | None
    eps: str | float | None  # an attribute's name, so that later changes count, or the value
    shape: tuple[int, ...] | None  # None: the input's last axis
    group_size: int | None
    weight_offset: float
    offset_is_rounded: bool  # to the weight's dtype
    rounding: str
    output: str  # its dtype: "input", "promoted" with the weight's, or "narrow weight" as in T5
    activation: str | None
    gate_first: bool
    arguments: tuple[str, ...]  # forward's own names
    gate_is_optional: bool
    reshapes_one_token: bool  # the module's own forward then runs, to keep its shapes
    memory_efficient: bool


def apply(recipe: Recipe, module: Any, x: Tensor, gate: Tensor | None, normalize: Normalize) -> Tensor:
    weight = recipe["weight"] and getattr(module, recipe["weight"])
    bias = recipe["bias"] and getattr(module, recipe["bias"])
    eps = getattr(module, recipe["eps"]) if isinstance(recipe["eps"], str) else recipe["eps"]
    shape, offset, rounding, out_dtype = recipe["shape"], recipe["weight_offset"], recipe["rounding"], None
    if isinstance(weight, Tensor):
        if weight.dtype != x.dtype and recipe["output"] != "input":
            out_dtype = torch.promote_types(x.dtype, weight.dtype)
            if recipe["output"] == "narrow weight":
                out_dtype, rounding = (weight.dtype, rounding) if weight.itemsize == 2 else (out_dtype, "once")
        if recipe["offset_is_rounded"]:
            weight, offset = weight + offset, 0.0
    if gate is not None and gate.shape != x.shape:
        x, gate = torch.broadcast_tensors(x, gate)

    tensors: tuple[Any, ...] = (x, weight, bias) if gate is None else (x, weight, bias, None, gate)
    options: tuple[Any, ...] = (eps, offset, rounding, out_dtype, recipe["memory_efficient"] and gate is None)
    if gate is not None:
        options += (False, recipe["activation"], recipe["gate_first"])
    if size := recipe["group_size"]:
        grouped = tuple(t if t is None else t.unflatten(-1, (t.shape[-1] // size, size)) for t in tensors)
        y: Tensor = normalize((size,), options, grouped).flatten(-2)
    else:
        y = normalize(shape or (x.shape[-1],), options, tensors)
    return y


def passes_tensors_as_they_are(recipe: Recipe) -> bool:
    """Whether `apply` hands the kernels just the input and the weight."""
    is_more = recipe["bias"] or recipe["activation"] or recipe["group_size"] or recipe["offset_is_rounded"]
    return recipe["weight"] is not None and not is_more


def describe(recipe: Recipe) -> str:
    words = ["rounds once" if recipe["rounding"] == "once" else "rounds before the weight"]
    for applies, text in (
        (not recipe["weight"], "no weight"),
        (recipe["weight_offset"], "1 + weight"),
        (recipe["bias"], "bias"),
        (recipe["output"] == "narrow weight", "output in a 16-bit weight's dtype"),
        (recipe["group_size"], f"groups of {recipe['group_size']}"),
        (recipe["activation"], f"{recipe['activation']} gate {'before' if recipe['gate_first'] else 'after'}"),
        (recipe["reshapes_one_token"], "keeps its own forward for inputs of shape (batch, 1, width)"),
        (recipe["memory_efficient"] and not recipe["activation"], "memory-efficient"),
    ):
        words += [text] if applies else []
    return ", ".join(words)
