"""The block's autograd function. It saves x and fc1's output; backward computes the norm and the activation again."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._spec.operands import forward_results
from ..._spec.options import Options
from ..._spec.overlap import check_storage
from .._dispatch.activation import Activation
from .._dispatch.autograd import dense
from .._dispatch.internals import is_plain, view_that_is_no_view
from .._dispatch.operators import compute_or_show
from .._dispatch.request import Request, present
from ._delivery import Delivery
from ._parallel import Parallel
from ._precision import Precision

_NORM_INPUTS = ("x", "weight", "bias")
_SAVED = ("inp", "layer_norm_weight", "layer_norm_bias", "fc1_weight", "fc2_weight", "fc1's saved output")


class Block(NamedTuple):
    norm: Options
    activation: Activation
    precision: Precision
    parallel: Parallel
    delivery: Delivery
    returns_normalised: bool
    returns_gathered: bool
    adds_bias: bool  # fc2's. Otherwise it is returned


class BlockFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Block, *tensors: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """`tensors`: x, the norm's weight and bias, fc1's, and fc2's."""
        *norm_inputs, fc1_weight, fc1_bias, fc2_weight, fc2_bias = tensors
        precision, parallel, shape = block.precision, block.parallel, tensors[0].shape
        norm = _norm_tensors(norm_inputs)
        normalised = compute_or_show(Request(block.norm, norm, ("y",)))["y"] if block.returns_normalised else None
        inputs = precision.normalised(block.norm, norm, parallel, normalised)
        hidden = precision.output(inputs, precision.weight("fc1_weight", fc1_weight, True), fc1_bias)
        activated = precision.operand(block.activation.forward(hidden), False, True, False)
        added, returned = (fc2_bias, None) if block.adds_bias else (None, fc2_bias)
        output = precision.output(activated, precision.weight("fc2_weight", fc2_weight, True), added)

        ctx.block = block
        ctx.save_for_backward(*norm_inputs, fc1_weight, fc2_weight, hidden)
        ctx.set_materialize_grads(False)
        if normalised is not None and block.returns_gathered:
            normalised = inputs if isinstance(inputs, Tensor) else parallel.gather(normalised).wait()
            normalised = _shaped(normalised, (shape[0] * parallel.size, *shape[1:]))
        elif normalised is not None:
            normalised = _shaped(normalised, shape)
        return (
            _shaped(parallel.reduce(output).wait(), shape),
            normalised,
            None if returned is None else returned.to(output.dtype, copy=True),
        )

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("LayerNormMLP has no second derivative; call backward without create_graph")
        with torch.autocast(ctx.block.delivery.weights["fc1_weight"].device.type, enabled=False):
            return None, *_backward(ctx.block, ctx.saved_tensors, ctx.needs_input_grad[1:], *gradients)


def _backward(block: Block, saved: Any, needs: Any, doutput: Any, dreturned: Any, dfc2_bias: Any) -> list[Any]:
    for name, tensor in zip(_SAVED, saved, strict=True):
        if tensor is not None and is_plain(tensor):
            check_storage(name, tensor)
    doutput, dreturned = dense(doutput), dense(dreturned)
    *norm_inputs, fc1_weight, fc2_weight, hidden = saved
    needs_fc1, needs_fc1_bias, needs_fc2, needs_fc2_bias = needs[3:]
    precision, parallel, delivery, norm = block.precision, block.parallel, block.delivery, _norm_tensors(norm_inputs)
    delivery.begin()
    doutput = hidden.new_zeros(norm["x"].shape) if doutput is None else doutput.reshape(norm["x"].shape)
    every_doutput = parallel.gather(doutput)
    again = compute_or_show(Request(block.norm, norm, forward_results(block.norm, norm, statistics=True)))
    inputs = parallel.gather(again.pop("y")) if needs_fc1 else None  # overlaps the two GEMMs that follow

    dfc2 = precision.operand(every_doutput.wait(), True, True, needs_fc2)
    dactivated = precision.input_gradient(dfc2, precision.weight("fc2_weight", fc2_weight, False))
    activated, dhidden = block.activation.backward([hidden], dactivated)
    del dactivated
    dfc1 = precision.operand(dhidden, True, True, needs_fc1)
    dnormalised = precision.input_gradient(dfc1, precision.weight("fc1_weight", fc1_weight, False))
    if dreturned is not None and block.returns_gathered:
        dnormalised += dreturned.reshape(dnormalised.shape)
    reduced = parallel.reduce(dnormalised)  # overlaps the weight gradients

    found: list[Any] = [None] * 4
    if needs_fc1_bias:
        found[1] = delivery.deliver_bias("fc1_bias", dhidden.sum(0))
    if needs_fc2_bias and (block.adds_bias or dfc2_bias is not None):
        found[3] = delivery.deliver_bias("fc2_bias", doutput.sum(0) if block.adds_bias else dfc2_bias)
    if needs_fc2:
        found[2] = delivery.deliver("fc2_weight", precision, dfc2, precision.operand(activated, False, False, True))
    del activated
    if inputs is not None:
        found[0] = delivery.deliver("fc1_weight", precision, dfc1, precision.operand(inputs.wait(), False, False, True))

    dy = reduced.wait()
    if dreturned is not None and not block.returns_gathered:
        dy += dreturned.reshape(dy.shape)
    wanted = tuple(f"d{name}" for name, need in zip(_NORM_INPUTS, needs, strict=False) if need)
    gradients = compute_or_show(Request(block.norm, {"dy": dy, **norm, **again}, wanted)) if wanted else {}
    dx = gradients["dx"].reshape(norm_inputs[0].shape) if "dx" in gradients else None
    return [dx, gradients.get("dweight"), gradients.get("dbias"), *found]


def _norm_tensors(norm_inputs: Any) -> dict[str, Tensor]:
    x, *parameters = norm_inputs
    return present(_NORM_INPUTS, (x.reshape(-1, x.shape[-1]).resolve_neg(), *parameters))


def _shaped(matrix: Tensor, shape: Any) -> Tensor:
    """A reshaped result that is no view: Megatron's pipeline refuses those, and autograd their change in place."""
    return view_that_is_no_view(matrix.contiguous(), shape)  # type: ignore[no-any-return]
