"""A block's forward for a few rows that need no gradient: the norm, fc1 and the activation are one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._spec.projection import MOST_MATRICES, MOST_ROWS, Projection, named_operands
from .._dispatch.internals import is_plain
from .._dispatch.kernels import has_kernels
from .._dispatch.projection import project
from ._function import BlockCall
from ._precision import Plain


def has_few_rows(block: BlockCall, names: Sequence[str], given: Sequence[Tensor]) -> bool:
    """Whether `few_rows_forward` serves it. `given` is the input, and then the parameters or their pieces."""
    if given[0].shape[:-1].numel() > MOST_ROWS or type(block.precision) is not Plain or block.parallel.size > 1:
        return False
    layers = [each for name, each in zip(names, given, strict=True) if name.startswith("fc")]
    are_usable = all(is_plain(each) and each.dtype == block.precision.dtype for each in layers)
    return are_usable and has_kernels(given[0]) and names.count("fc1_weight") <= MOST_MATRICES


def few_rows_forward(block: BlockCall, names: Sequence[str], given: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    """The output, and the norm's if it is returned."""

    def pieces(wanted: str) -> list[Tensor]:
        is_left_out = wanted == block.last_bias and not block.adds_bias
        return [] if is_left_out else [each for name, each in zip(names, given, strict=True) if name == wanted]

    matrices, biases = pieces("fc1_weight"), pieces("fc1_bias")
    if block.activation and block.activation.gated:
        matrices, biases = ([half for whole in each for half in whole.chunk(2)] for each in (matrices, biases))
    weight, bias = (next(iter(pieces(name)), None) for name in ("layer_norm_weight", "layer_norm_bias"))
    settings = Projection(block.norm, block.activation, returns_normalised=block.returns_normalised)
    outputs = [*project(settings.text, named_operands(given[0], weight, bias, matrices, biases or None))]
    normalised = outputs.pop() if block.returns_normalised else None
    if block.activation:
        second = named_operands(outputs[0], None, None, pieces("fc2_weight"), pieces("fc2_bias") or None)
        outputs = [*project(Projection().text, second)]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1), normalised
