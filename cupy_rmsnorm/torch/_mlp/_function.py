"""The blocks' two passes. Forward saves x and fc1's output; backward computes the norm and the activation again."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._spec.operands import forward_results
from ..._spec.options import Options
from ..._spec.overlap import check_storage
from .._dispatch.activation import Activation
from .._dispatch.autograd import dense
from .._dispatch.internals import is_plain
from .._dispatch.operators import compute_or_show
from .._dispatch.request import Request
from ._delivery import Delivery
from ._gemm import Group
from ._internals import view_that_is_no_view
from ._parallel import Parallel, Shards
from ._precision import BOTH, COLUMNS, ROWS, Precision
from ._quantize import Fp8

_NORM = {"x": "inp", "weight": "layer_norm_weight", "bias": "layer_norm_bias"}
Named = Mapping[str, Tensor]  # "inp", the norm's parameters, and "fc1_weight" to "fc2_bias", as far as there are any
_GradientsByName = dict[str, Tensor | None]  # by the same names. None where autograd is to get none


class BlockCall(NamedTuple):
    norm: Options
    activation: Activation | None  # None where the block ends with fc1
    precision: Precision[Any]
    returns_normalised: bool
    adds_bias: bool  # the last layer's
    keeps_hidden: bool
    delivery: Delivery = Delivery()
    parallel: Parallel = Parallel()
    returns_gathered: bool = False
    fsdp_group: "Group | None" = None

    @property
    def last_bias(self) -> str:
        return "fc2_bias" if self.activation else "fc1_bias"


def forward(block: BlockCall, tensors: Named) -> tuple[Tensor, Tensor | None, Tensor]:
    """The output, the norm's if it is returned, and fc1's."""
    precision, parallel, norm, shape = block.precision, block.parallel, _norm_tensors(tensors), tensors["inp"].shape
    gathered_rows = (shape[0] * parallel.size, *shape[1:-1]) if parallel.splits_sequence else shape[:-1]
    normalised = compute_or_show(Request(block.norm, norm, ("y",)))["y"] if block.returns_normalised else None
    inputs, hidden = _first_layer(block, tensors, norm, normalised)
    if normalised is not None and block.returns_gathered:
        everyone = inputs if isinstance(inputs, Tensor) else parallel.gather(normalised).wait()
        normalised = _shaped(everyone, gathered_rows)
    elif normalised is not None:
        normalised = _shaped(normalised, shape[:-1])
    if not block.activation:
        return _shaped(hidden, gathered_rows), normalised, hidden
    activated, bias = (
        precision.activated(block.activation, hidden),
        tensors.get("fc2_bias") if block.adds_bias else None,
    )
    gemm = precision.output(activated, precision.weight("fc2_weight", tensors["fc2_weight"], ROWS), bias)
    return _shaped(parallel.summed_output(gemm), shape[:-1]), normalised, hidden


def _first_layer(
    block: BlockCall, tensors: Named, norm: Named, normalised: Tensor | None = None
) -> tuple[Tensor | Fp8, Tensor]:
    """Its input for every rank's tokens, and its output."""
    precision, bias = block.precision, tensors.get("fc1_bias") if block.activation or block.adds_bias else None
    inputs = precision.normalised(block.norm, norm, normalised, block.parallel)
    gemm = precision.output(inputs, precision.weight("fc1_weight", tensors["fc1_weight"], ROWS), bias)
    if not block.parallel.overlaps_gather:
        return inputs, gemm.run()
    everyone, hidden = gemm.after_gather(block.parallel.group)
    return precision.with_everyones(inputs, everyone, ROWS), hidden


def backward(
    block: BlockCall, tensors: Named, needs: Collection[str], doutput: Tensor, dreturned: Any
) -> dict[str, Any]:
    """The gradients that autograd is to get. `tensors` also has "hidden", if that was kept."""
    precision, parallel, delivery, norm = block.precision, block.parallel, block.delivery, _norm_tensors(tensors)
    doutput, found = _matrix(doutput), _GradientsByName()
    again = compute_or_show(Request(block.norm, norm, forward_results(block.norm, norm, statistics=True)))
    normalised, needs_fc1 = again.pop("y"), "fc1_weight" in needs
    inputs = parallel.gather(normalised) if needs_fc1 else None  # overlaps the GEMMs of the inputs' gradients
    dhidden: Tensor | Fp8 = doutput
    summands = doutput
    if block.activation:
        dhidden, summands = _through_second_layer(block, block.activation, tensors, needs, doutput, found)

    dfc1 = precision.operand("fc1_gradient", dhidden, BOTH if needs_fc1 else ROWS)
    gemm = precision.input_gradient(dfc1, precision.weight("fc1_weight", tensors["fc1_weight"], COLUMNS))
    dgathered, dlocal = (dreturned, None) if block.returns_gathered else (None, dreturned)
    dnormalised = parallel.summed(gemm, parallel.overlaps_gradient_scatter, dgathered)  # overlaps fc1's own gradients
    if "fc1_bias" in needs and (block.activation or block.adds_bias):
        found["fc1_bias"] = delivery.deliver_bias("fc1_bias", summands.sum(0).to(precision.dtype))
    if inputs is not None:
        gemm = precision.weight_gradient(dfc1, precision.operand("fc1_input", inputs.wait(), COLUMNS))
        found["fc1_weight"] = delivery.deliver("fc1_weight", gemm)

    dy = dnormalised.wait() if dlocal is None else dnormalised.wait().add_(dlocal.reshape(normalised.shape))
    if wanted := {f"d{name}": own for name, own in _NORM.items() if own in needs}:
        gradients = compute_or_show(Request(block.norm, {"dy": dy, **norm, **again}, tuple(wanted)))
        found |= {own: gradients[name] for name, own in wanted.items()}
    if (dinp := found.get("inp")) is not None:
        found["inp"] = dinp.reshape(tensors["inp"].shape)
    return found


def _through_second_layer(
    block: BlockCall,
    activation: Activation,
    tensors: Named,
    needs: Collection[str],
    doutput: Tensor,
    found: _GradientsByName,
) -> tuple[Tensor | Fp8, Tensor]:
    """The gradient of fc1's output, and rows whose sum is its bias's. fc2's own go into `found`."""
    precision, parallel, forms = block.precision, block.parallel, BOTH if "fc2_weight" in needs else ROWS
    hidden = tensors["hidden"] if "hidden" in tensors else _first_layer(block, tensors, _norm_tensors(tensors))[1]
    dfc2 = precision.gathered("fc2_gradient", doutput, forms, parallel)
    gemm = precision.input_gradient(dfc2, precision.weight("fc2_weight", tensors["fc2_weight"], COLUMNS))
    everyone, dactivated = gemm.after_gather(parallel.group) if parallel.overlaps_gather else (None, gemm.run())
    activated, dhidden, summands = precision.through(activation, hidden, dactivated, needs)
    del dactivated, hidden
    if "fc2_bias" in needs and block.adds_bias:
        found["fc2_bias"] = block.delivery.deliver_bias("fc2_bias", doutput.sum(0))
    if "fc2_weight" in needs:
        dfc2 = dfc2 if everyone is None else precision.with_everyones(dfc2, everyone, forms)
        gemm = precision.weight_gradient(dfc2, precision.operand("fc2_input", activated, COLUMNS))
        found["fc2_weight"] = block.delivery.deliver("fc2_weight", gemm)
    return dhidden, summands


class BlockFunction(torch.autograd.Function):
    """Several tensors may have one name: they are the pieces of a parameter, joined along its first axis."""

    @staticmethod
    def forward(ctx: Any, block: BlockCall, names: Sequence[str], *given: Tensor) -> tuple[Tensor | None, ...]:
        tensors = joined(names, given)
        output, normalised, hidden = forward(block, tensors)
        block.precision.end_forward()
        kept = [given[0], hidden] if block.keeps_hidden else [given[0]]
        # Ranks that split fc1 between them have different outputs of it.
        groups = [block.fsdp_group, None if block.fsdp_group is block.parallel.group else block.fsdp_group]
        ctx.shards = [Shards(each, group) for each, group in zip(kept, groups, strict=False)]
        ctx.save_for_backward(*[shards.own(each) for shards, each in zip(ctx.shards, kept, strict=True)], *given[1:])
        ctx.block, ctx.names, ctx.output = block, names, (output.shape, output.dtype)
        ctx.set_materialize_grads(False)
        bias = None if block.adds_bias else tensors.get(block.last_bias)
        return output, normalised, None if bias is None else bias.to(output.dtype, copy=True)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(
        ctx: Any, doutput: Tensor | None, dnormalised: Tensor | None, dbias: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("the block has no second derivative; call backward without create_graph")
        block, names, saved = ctx.block, ctx.names, ctx.saved_tensors
        saved_names = [*("inp", "hidden")[: len(ctx.shards)], *names[1:]]
        for name, tensor in zip(saved_names, saved, strict=True):
            if is_plain(tensor):
                check_storage(name, tensor)
        activations = [shards.whole(each) for shards, each in zip(ctx.shards, saved, strict=False)]
        parameters, wanted = saved[len(activations) :], ctx.needs_input_grad[2:]
        needs = {name for name, need in zip(names, wanted, strict=True) if need}
        block.delivery.begin()
        doutput = saved[0].new_zeros(ctx.output[0], dtype=ctx.output[1]) if doutput is None else dense(doutput)
        dnormalised = None if dnormalised is None else dense(dnormalised)
        with without_autocast(doutput):
            found = backward(block, joined(saved_names, [*activations, *parameters]), needs, doutput, dnormalised)
        if dbias is not None and block.last_bias in needs:
            found[block.last_bias] = block.delivery.deliver_bias(block.last_bias, dbias)
        return None, None, *_pieces(found, names, [activations[0], *parameters])


def without_autocast(like: Tensor) -> contextlib.AbstractContextManager[object]:
    kind = like.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext()


def joined(names: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    pieces: dict[str, list[Tensor]] = {}
    for name, tensor in zip(names, tensors, strict=True):
        pieces.setdefault(name, []).append(tensor)
    return {name: torch.cat(each) if len(each) > 1 else each[0] for name, each in pieces.items()}


def _pieces(gradients: _GradientsByName, names: Sequence[str], likes: Sequence[Tensor]) -> list[Tensor | None]:
    pieces, starts = [], dict.fromkeys(names, 0)
    for name, like in zip(names, likes, strict=True):
        gradient, start = gradients.get(name), starts[name]
        starts[name] += like.shape[0]
        pieces.append(gradient if gradient is None or names.count(name) == 1 else gradient[start : starts[name]])
    return pieces


def _norm_tensors(tensors: Named) -> dict[str, Tensor]:
    found = {name: tensors[own] for name, own in _NORM.items() if own in tensors}
    return found | {"x": _matrix(found["x"]).resolve_neg()}


def _matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])


def _shaped(matrix: Tensor, rows: Sequence[int]) -> Tensor:
    """A reshaped result that is no view: Megatron's pipeline refuses those, and autograd their change in place."""
    return view_that_is_no_view(matrix.contiguous(), (*rows, matrix.shape[1]))  # type: ignore[no-any-return]
