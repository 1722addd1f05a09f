"""A block on one rank as a pair of operators, for torch.compile and torch.export. Programs store `settings`."""

import ast
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._spec.options import checked_options, from_text
from .._dispatch.activation import Activation
from .._dispatch.internals import constant_under_dynamo
from ._context import scaling_to_run
from ._function import Block, backward, forward, without_autocast
from ._precision import precision_for
from ._recipes import read_scaling


@constant_under_dynamo
def settings_text(
    names: str, eps: float, offset: float, centered: bool, dtype: torch.dtype, activation: str | None, parameters: str,
    scaling: str | None, *flags: bool,
) -> str:  # fmt: skip
    """`flags` are Block's from `returns_normalised` to `keeps_hidden`."""
    norm = checked_options(eps=eps, weight_offset=offset, centered=centered, out_dtype=dtype).text
    settings = {"names": names, "norm": norm, "activation": activation, "activation_params": parameters}
    return repr(settings | {"scaling": scaling, "flags": flags})


@functools.lru_cache(maxsize=256)
def _read(text: str) -> Any:
    settings = ast.literal_eval(text)
    name, parameters, scaling = (settings[key] for key in ("activation", "activation_params", "scaling"))
    activation = name and Activation.named(name, ast.literal_eval(parameters))
    return settings["names"].split(), from_text(settings["norm"]), activation, read_scaling(scaling), settings["flags"]


def _block(tensors: Sequence[Tensor], text: str, needs: str | None = None) -> tuple[Block, dict[str, Tensor]]:
    """`needs` is None in forward."""
    names, norm, activation, scaling, flags = _read(text)
    named = dict(zip([*names, "hidden"], tensors, strict=False))
    if needs is None:
        scaling = scaling_to_run(named["layer_norm_weight"], scaling)
    counts_tokens = needs and ("fc1_weight" in needs or "fc2_weight" in needs)
    sizes = {
        f"the size of {name}'s axis {axis}": named[name].shape[axis]
        for name in names
        if "fc" in name and "weight" in name
        for axis in (0, 1)
    }
    sizes |= {"inp's number of tokens": named["inp"].shape[:-1].numel()} if counts_tokens else {}
    precision = precision_for(named["inp"], getattr(torch, norm.out_dtype), scaling, sizes if scaling else {})
    return Block(norm, activation, precision, *flags), named


@torch.library.custom_op("cupy_rmsnorm::block", mutates_args=(), schema="(Tensor[] tensors, str settings) -> Tensor[]")
def block(tensors: Sequence[Tensor], settings: str) -> list[Tensor]:
    """The output, then the norm's if it is returned, then fc1's if it is kept."""
    found, named = _block(tensors, settings)
    with without_autocast(tensors[0]):
        output, normalised, hidden = forward(found, named)
    return [output, *[normalised] * found.returns_normalised, *[hidden] * found.keeps_hidden]  # type: ignore[list-item]


@block.register_fake
def _block_blanks(tensors: Sequence[Tensor], settings: str) -> list[Tensor]:
    names, norm, activation, _, (returns_normalised, _, keeps_hidden) = _read(settings)
    x, wide = tensors[0], tensors[names.index("fc1_weight")].shape[0]
    shapes = [x.shape if activation else (*x.shape[:-1], wide), *[x.shape] * returns_normalised]
    shapes += [(x.numel() // x.shape[-1], wide)] * keeps_hidden
    return [x.new_empty(shape, dtype=getattr(torch, norm.out_dtype)) for shape in shapes]


@torch.library.custom_op(
    "cupy_rmsnorm::block_backward",
    mutates_args=(),
    schema="(Tensor[] gradients, Tensor[] tensors, str settings, str needs) -> Tensor[]",
)
def block_backward(gradients: Sequence[Tensor], tensors: Sequence[Tensor], settings: str, needs: str) -> list[Tensor]:
    """`tensors` are forward's, and then fc1's output if it was kept. `needs` names those whose gradients it returns."""
    found, named = _block(tensors, settings, needs)
    with without_autocast(tensors[0]):
        results = backward(found, named, needs.split(), gradients[0], gradients[1] if gradients[1:] else None)
    return [results[name].to(named[name].dtype).contiguous() for name in needs.split()]


@block_backward.register_fake
def _gradient_blanks(gradients: Sequence[Tensor], tensors: Sequence[Tensor], settings: str, needs: str) -> list[Tensor]:
    likes = [tensors[_read(settings)[0].index(name)] for name in needs.split()]
    return [like.new_empty(like.shape) for like in likes]


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    tensors, ctx.settings = inputs
    names, *_, (returns_normalised, _, _) = _read(ctx.settings)
    ctx.returned, ctx.needs = (
        1 + returns_normalised,
        [n for n, t in zip(names, tensors, strict=True) if t.requires_grad],
    )
    ctx.mark_non_differentiable(*output[ctx.returned :])
    ctx.save_for_backward(*tensors, *output[ctx.returned :])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> Any:
    found = block_backward(gradients[: ctx.returned], ctx.saved_tensors, ctx.settings, " ".join(ctx.needs))
    return [dict(zip(ctx.needs, found, strict=True)).get(name) for name in _read(ctx.settings)[0]], None


block.register_autograd(_differentiate, setup_context=_save)
