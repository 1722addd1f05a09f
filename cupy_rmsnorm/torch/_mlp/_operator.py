"""A block on one rank as a pair of operators, for torch.compile and torch.export. Programs store `settings`."""

import ast
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._spec.options import Options, checked_options, from_text
from .._dispatch.activation import Activation
from .._dispatch.internals import constant_under_dynamo
from ._few_rows import few_rows_forward, has_few_rows
from ._function import BlockCall, backward, forward, without_autocast
from ._precision import precision_for
from ._recipes import Scaling, read_scaling
from ._steps import scaling_to_run


@constant_under_dynamo
def settings_text(
    names: str, eps: float, offset: float, centered: bool, dtype: torch.dtype, activation: str | None, parameters: str,
    scaling: str | None, *flags: bool,
) -> str:  # fmt: skip
    """`flags` are those of `_Settings`, from `returns_normalised` on."""
    norm = checked_options(eps=eps, weight_offset=offset, centered=centered, out_dtype=dtype).text
    settings = {"names": names, "norm": norm, "activation": activation, "activation_params": parameters}
    return repr(settings | {"scaling": scaling, "flags": flags})


class _Settings(NamedTuple):
    names: list[str]  # of the tensors
    norm: Options
    activation: Activation | None
    scaling: Scaling | None
    returns_normalised: bool
    adds_bias: bool
    keeps_hidden: bool
    is_inference: bool = False  # no gradient was needed when it was traced

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.norm.out_dtype or "")  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _read(text: str) -> _Settings:
    stored = ast.literal_eval(text)
    name, parameters = stored["activation"], ast.literal_eval(stored["activation_params"])
    activation = Activation.named(name, parameters) if name else None
    norm, scaling = from_text(stored["norm"]), read_scaling(stored["scaling"])
    return _Settings(stored["names"].split(), norm, activation, scaling, *stored["flags"])


def _block(tensors: Sequence[Tensor], text: str, needs: str | None = None) -> tuple[BlockCall, dict[str, Tensor]]:
    """`needs` is None in forward."""
    settings = _read(text)
    named = dict(zip([*settings.names, "hidden"], tensors, strict=False))
    scaling = scaling_to_run(settings.scaling) if needs is None else settings.scaling
    sizes: dict[str, int] = {}
    for name in ("fc1_weight", "fc2_weight"):
        if name in named:
            sizes |= {f"the size of {name}'s axis {axis}": size for axis, size in enumerate(named[name].shape)}
    if needs and ("fc1_weight" in needs or "fc2_weight" in needs):
        sizes["inp's number of tokens"] = named["inp"].shape[:-1].numel()
    precision = precision_for(named["inp"], settings.dtype, scaling, sizes)
    flags = settings.returns_normalised, settings.adds_bias, settings.keeps_hidden
    return BlockCall(settings.norm, settings.activation, precision, *flags), named


@torch.library.custom_op("cupy_rmsnorm::block", mutates_args=(), schema="(Tensor[] tensors, str settings) -> Tensor[]")
def block(tensors: Sequence[Tensor], settings: str) -> list[Tensor]:
    """The output, then the norm's if it is returned, then fc1's if it is kept."""
    call, named = _block(tensors, settings)
    with without_autocast(tensors[0]):
        if _read(settings).is_inference and has_few_rows(call, [*named], tensors):
            return [each.contiguous() for each in few_rows_forward(call, [*named], tensors) if each is not None]
        output, normalised, hidden = forward(call, named)
    results = [output] if normalised is None else [output, normalised]
    return [*results, hidden] if call.keeps_hidden else results


@block.register_fake
def _block_blanks(tensors: Sequence[Tensor], settings: str) -> list[Tensor]:
    read, x = _read(settings), tensors[0]
    wide = tensors[read.names.index("fc1_weight")].shape[0]
    shapes: list[Sequence[int]] = [x.shape if read.activation else (*x.shape[:-1], wide)]
    if read.returns_normalised:
        shapes.append(x.shape)
    if read.keeps_hidden:
        shapes.append((x.numel() // x.shape[-1], wide))
    return [x.new_empty(shape, dtype=read.dtype) for shape in shapes]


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
    return [results[name].to(named[name].dtype).contiguous() for name in needs.split()]  # type: ignore[union-attr]


@block_backward.register_fake
def _gradient_blanks(gradients: Sequence[Tensor], tensors: Sequence[Tensor], settings: str, needs: str) -> list[Tensor]:
    likes = [tensors[_read(settings).names.index(name)] for name in needs.split()]
    return [like.new_empty(like.shape) for like in likes]


def _save(ctx: Any, inputs: tuple[list[Tensor], str], output: list[Tensor]) -> None:
    tensors, ctx.settings = inputs
    settings = _read(ctx.settings)
    ctx.returned = 2 if settings.returns_normalised else 1
    ctx.needs = [name for name, tensor in zip(settings.names, tensors, strict=True) if tensor.requires_grad]
    ctx.mark_non_differentiable(*output[ctx.returned :])
    ctx.save_for_backward(*tensors, *output[ctx.returned :])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[list[Tensor | None], None]:
    found = block_backward(gradients[: ctx.returned], ctx.saved_tensors, ctx.settings, " ".join(ctx.needs))
    return [dict(zip(ctx.needs, found, strict=True)).get(name) for name in _read(ctx.settings).names], None


block.register_autograd(_differentiate, setup_context=_save)
