"""An MLP's activation, gated or not, and its backward."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._plan.layout import ALIGNMENT
from ..._plan.sizes import ceil_div
from ..._plan.source import Constant
from ..._spec.curves import ActivationSettings
from ..._spec.dtypes import accumulator, dtype_name
from .autograd import dense
from .elementwise import THREADS, WARPS, Description, aligned, aligned_rows, launch, shown_to_tracers
from .internals import direct_apply, is_transformed, is_watched
from .kernels import has_kernels

# Each activation's curve, and whether the second half of fc1's output multiplies it.
ACTIVATIONS = {
    **{name: (name, False) for name in ("gelu", "qgelu", "relu", "srelu", "silu")},
    **{"geglu": ("gelu", True), "glu": ("sigmoid", True), "qgeglu": ("qgelu", True), "reglu": ("relu", True)},
    **{"sreglu": ("srelu", True), "swiglu": ("silu", True), "clamped_swiglu": ("qgelu", True)},
}
SCHEMA = "str curve, bool gated, float alpha, float limit, float offset, bool stepwise"  # an Activation's fields


class Activation(ActivationSettings):
    __slots__ = ()

    @classmethod
    def named(cls, name: str, parameters: Mapping[str, float] | None) -> "Activation":
        if name not in ACTIVATIONS:
            raise ValueError(f"activation is {name!r}; it must be one of {', '.join(ACTIVATIONS)}")
        defaults = {"alpha": 1.702, "limit": 7.0, "glu_linear_offset": 1.0} if name == "clamped_swiglu" else {}
        if unknown := set(parameters or ()) - set(defaults):
            raise ValueError(f"activation_params has {sorted(unknown)}; {name} takes {sorted(defaults) or 'none'}")
        settings: Any = map(float, (defaults | dict(parameters or {})).values())
        return cls(*ACTIVATIONS[name], *settings)

    @property
    def constants(self) -> dict[str, Constant]:
        """What a kernel has compiled in."""
        return {"kCurve": f"Curve::k{self.curve.title()}", "kGated": self.gated, "kStepwise": self.stepwise}

    def forward(self, *hidden: Tensor) -> Tensor:
        """`hidden` is fc1's output, or its two halves apart."""
        return _activation(hidden, None, None, *self)[0] if has_kernels(hidden[0]) else self.formula(*hidden)

    def quantized(self, hidden: Tensor, scale: Tensor) -> list[Tensor]:
        """The output over the scale in e4m3, and magnitudes of which the largest is the output's."""
        return _activation([hidden], None, scale, *self)

    def backward(self, hidden: Sequence[Tensor], doutput: Tensor) -> list[Tensor]:
        """The output again and the gradient of fc1's output, or the gradients of the two halves."""
        if has_kernels(doutput):
            return _activation(hidden, doutput, None, *self)
        with torch.enable_grad():
            output = self.formula(*(leaves := [each.detach().requires_grad_() for each in hidden]))
        return [output.detach(), *torch.autograd.grad(output, leaves, doutput)][-2:]

    def gradients(self, inputs: Sequence[Tensor], doutput: Tensor) -> list[Tensor]:
        """Of a gated activation's two halves, or of another's one input."""
        return self.backward(inputs, doutput) if self.gated else _ungated_gradient(*inputs, doutput, *self)

    def gradients_by_formula(self, inputs: Sequence[Tensor], doutput: Tensor) -> list[Tensor]:
        """The same in torch's own operations, which can be batched and derived."""
        return list(torch.func.vjp(self.formula, *inputs)[1](doutput))

    def halves(self, hidden: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        if not self.gated:
            return hidden[0], None
        a, b = hidden if len(hidden) == 2 else hidden[0].tensor_split(2, -1)
        return a, b

    def formula(self, *hidden: Tensor) -> Tensor:
        dtype = hidden[0].dtype
        a, b = self.halves([each.to(torch.promote_types(dtype, torch.float32)) for each in hidden])
        curves: dict[str, Callable[[Tensor], Tensor]] = {
            "gelu": lambda a: F.gelu(a, approximate="tanh"),
            "exactgelu": F.gelu,
            "qgelu": lambda a: a * torch.sigmoid(self.alpha * a),
            "srelu": lambda a: F.relu(a).square(),
            "sigmoid": torch.sigmoid,
            "relu": F.relu,
            "silu": F.silu,
        }
        output: Tensor = curves[self.curve](a.clamp(max=self.limit))
        output = output.to(dtype).to(a.dtype) if self.stepwise else output
        if b is not None:
            output = output * (b.clamp(-self.limit, self.limit) + self.linear_offset)
        return output.to(dtype)


def activated(activation: Activation, *inputs: Tensor) -> Tensor:
    """With gradients. It saves its inputs, and not the curve's values."""
    return (_ActivationFunction.apply if is_watched() else _apply_activation)(activation, *inputs)  # type: ignore[no-any-return]


class _ActivationFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, *inputs: Tensor) -> Any:
        ctx.activation = activation
        ctx.save_for_backward(*inputs)
        return activation.forward(*inputs)

    @staticmethod
    def backward(ctx: Any, doutput: Tensor) -> Any:
        inputs, doutput = ctx.saved_tensors, dense(doutput)
        # The kernel has no derivative of its own, and cannot read a batch of gradients.
        if torch.is_grad_enabled() or is_transformed(doutput):
            return None, *ctx.activation.gradients_by_formula(inputs, doutput)
        return None, *ctx.activation.gradients(inputs, doutput)


_apply_activation = direct_apply(_ActivationFunction)


class _AddressList(NamedTuple):
    """In the order of kernels_cu/mlp/activation.cuh. One that a call lacks is 0."""

    a: int
    b: int
    output: int = 0
    doutput: int = 0
    da: int = 0
    db: int = 0
    scale: int = 0
    largest: int = 0


def _blocks(rows: int, cols: int, itemsize: int) -> tuple[int, int]:
    """How many there are, and how many elements a thread takes."""
    elements = ALIGNMENT // itemsize if cols * itemsize % ALIGNMENT == 0 else 1
    return ceil_div(rows * cols // elements, THREADS), elements


def _blanks(
    hidden: Sequence[Tensor], doutput: Tensor | None, scale: Tensor | None, curve: str, gated: bool, *_: object
) -> list[Tensor]:
    first = hidden[0]
    whole = shape = first.shape
    if gated and len(hidden) == 1:
        shape = torch.Size((*whole[:-1], whole[-1] // 2))
    if scale is not None:
        warps = _blocks(shape[0], shape[1], first.itemsize)[0] * WARPS
        return [scale.new_empty(shape, dtype=torch.float8_e4m3fn), scale.new_empty(warps)]
    return [first.new_empty(shape)] if doutput is None else [first.new_empty(shape), first.new_empty(whole)]


def _kernel(
    dtype: torch.dtype, direction: str, cols: int, elements: int, quantizes: bool, *settings: Any
) -> Description:
    name = dtype_name(dtype)
    constants = {"kCols": cols, "kElements": elements, "kQuantizes": quantizes, **Activation(*settings).constants}
    return f"activation_{direction}", {"Format": name, "Acc": accumulator(name)}, constants


@shown_to_tracers(f"Tensor[] hidden, Tensor? doutput, Tensor? scale, {SCHEMA}", _blanks)
def _activation(hidden: Sequence[Tensor], doutput: Tensor | None, scale: Tensor | None, *settings: Any) -> list[Tensor]:
    return _launched(Activation(*settings), hidden, doutput, scale, _blanks(hidden, doutput, scale, *settings))


@shown_to_tracers(f"Tensor hidden, Tensor doutput, {SCHEMA}", lambda hidden, *_: [hidden.new_empty(hidden.shape)])
def _ungated_gradient(hidden: Tensor, doutput: Tensor, *settings: Any) -> list[Tensor]:
    """It does not write the output again."""
    return _launched(Activation(*settings), [hidden], doutput, None, [hidden.new_empty(hidden.shape)])


def _launched(
    activation: Activation,
    hidden: Sequence[Tensor],
    doutput: Tensor | None,
    scale: Tensor | None,
    results: list[Tensor],
) -> list[Tensor]:
    a, a_pitch = aligned_rows(hidden[0])
    b, b_pitch = aligned_rows(hidden[1]) if len(hidden) == 2 else (a, a_pitch)
    size, cols = a.itemsize, results[0].shape[-1]
    rows, width = results[0].numel() // max(cols, 1), a.shape[-1] * size
    half = width - cols * size  # where b starts in a row that holds both
    a_at, b_at, first, last = a.data_ptr(), b.data_ptr() + half, results[0].data_ptr(), results[-1].data_ptr()
    if doutput is not None:
        doutput = aligned(doutput)
        if len(hidden) == len(results):  # a gradient for each
            at = _AddressList(a_at, b_at, doutput=doutput.data_ptr(), da=first, db=last)
        else:
            at = _AddressList(a_at, b_at, output=first, doutput=doutput.data_ptr(), da=last, db=last + half)
    elif scale is not None:
        at = _AddressList(a_at, b_at, output=first, scale=scale.data_ptr(), largest=last)
    else:
        at = _AddressList(a_at, b_at, output=first)
    blocks, elements = _blocks(rows, cols, size)
    reals = activation.alpha, activation.limit, activation.linear_offset
    rest = struct.pack("=4q3d" if size == 8 else "=4q3f", rows, a_pitch, b_pitch, width, *reals)
    direction = "forward" if doutput is None else "backward"
    launch(_kernel, (direction, cols, elements, scale is not None, *activation), a, blocks, at, rest)
    return results
