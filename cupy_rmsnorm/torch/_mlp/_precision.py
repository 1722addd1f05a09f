"""How the operands of the block's GEMMs are prepared: in the activations' dtype, or in FP8 by one of the recipes."""

import abc
import sys
from collections.abc import Collection, Hashable, Mapping
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..._runtime import devices
from ..._spec.options import Options
from .._dispatch.activation import Activation
from .._dispatch.kernels import has_kernels
from .._dispatch.operators import compute_or_show
from .._dispatch.request import Request, Tensors
from ._delayed import SLOTS, Amaxes
from ._fp8_activation import quantized_backward
from ._gemm import Fp8Gemm, Gemm, Group
from ._parallel import Parallel
from ._quantize import BLOCK, E4M3, Forms, Fp8, How, largest_magnitude, quantize, restored
from ._recipes import Scaling

ROWS, COLUMNS = Forms(by_rows=True, by_columns=False), Forms(by_rows=False, by_columns=True)
BOTH = Forms(by_rows=True, by_columns=True)
Matrix = TypeVar("Matrix", Tensor, Fp8)  # as a GEMM reads it
_MULTIPLE = 16  # of every size in an FP8 GEMM


def has_row_scales(arch: int) -> bool:
    """Whether torch has an FP8 GEMM with a scale for each row. Where it has not, each tensor gets one scale."""
    since = "2.7" if arch < 120 else "2.8"
    return sys.platform != "win32" and (arch == 90 or torch.__version__ >= since)


class Precision(abc.ABC, Generic[Matrix]):
    """An operand, named as in SLOTS, is prepared once for the GEMMs that read its rows or columns."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.stored_scales: Mapping[str, Tensor] = {}  # of the weights that are kept in FP8

    def end_forward(self) -> None:
        """Only delayed scaling has anything to do then."""

    def normalised(self, options: Options, tensors: Tensors, known: Tensor | None, parallel: Parallel) -> Matrix:
        """fc1's input, gathered unless its GEMM does that. `known` is the norm's output, if it was needed anyway."""
        y = compute_or_show(Request(options, tensors, ("y",)))["y"] if known is None else known
        return self.gathered("fc1_input", y, ROWS, parallel)

    def gathered(self, slot: str, rows: Tensor, forms: Forms, parallel: Parallel) -> Matrix:
        if parallel.overlaps_gather:
            return self.operand(slot, rows, ROWS, parallel.group)
        return self.operand(slot, parallel.gather(rows).wait(), forms)

    def activated(self, activation: Activation, hidden: Tensor) -> Matrix:
        return self.operand("fc2_input", activation.forward(hidden), ROWS)

    def through(
        self, activation: Activation, hidden: Tensor, doutput: Tensor, needs: Collection[str]
    ) -> tuple[Tensor | Fp8, Tensor | Fp8, Tensor]:
        """What `operand` takes for fc2's input and fc1's gradient, and rows whose sum is that of the gradient's."""
        activated, dhidden = activation.backward([hidden], doutput)
        return activated, dhidden, dhidden

    @abc.abstractmethod
    def with_everyones(self, operand: Matrix, everyone: Tensor, forms: Forms) -> Matrix:
        """The operand, from the rows that a GEMM has gathered."""

    @abc.abstractmethod
    def weight(self, slot: str, weight: Tensor, forms: Forms) -> Matrix: ...

    @abc.abstractmethod
    def operand(self, slot: str, matrix: Any, forms: Forms, group: "Group | None" = None) -> Matrix:
        """Of a tensor, or of what `through` gave. The ranks of `group` must get the same scale."""

    @abc.abstractmethod
    def output(self, inputs: Matrix, weight: Matrix, bias: Tensor | None) -> Gemm | Fp8Gemm: ...

    @abc.abstractmethod
    def input_gradient(self, doutput: Matrix, weight: Matrix) -> Gemm | Fp8Gemm: ...

    @abc.abstractmethod
    def weight_gradient(self, doutput: Matrix, inputs: Matrix) -> Gemm | Fp8Gemm: ...


class Plain(Precision[Tensor]):
    """GEMMs in the activations' own dtype."""

    def with_everyones(self, operand: Tensor, everyone: Tensor, forms: Forms) -> Tensor:
        return everyone

    def weight(self, slot: str, weight: Tensor, forms: Forms) -> Tensor:
        scale = self.stored_scales.get(slot)
        return weight.to(self.dtype) if scale is None else restored(weight, scale, self.dtype)

    def operand(self, slot: str, matrix: Tensor, forms: Forms, group: "Group | None" = None) -> Tensor:
        return matrix

    def output(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Gemm:
        return Gemm(inputs, weight.t(), None if bias is None else bias.to(self.dtype))

    def input_gradient(self, doutput: Tensor, weight: Tensor) -> Gemm:
        return Gemm(doutput, weight)

    def weight_gradient(self, doutput: Tensor, inputs: Tensor) -> Gemm:
        return Gemm(doutput.t(), inputs)


class Current(Precision[Fp8]):
    """FP8 with scales from the values at hand. Quantised weights are kept in `kept`, if that is set, and reused."""

    kept: dict[Hashable, Fp8] | None = None
    has_blocks = False

    def __init__(self, dtype: torch.dtype, scaling: Scaling, arch: int) -> None:
        super().__init__(dtype)
        self.scaling, self.arch = scaling, arch

    def _format(self, slot: str) -> torch.dtype:
        return torch.float8_e5m2 if slot.endswith("gradient") and self.scaling.has_wide_gradients else E4M3

    def _fp8_norm(
        self, options: Options, tensors: Tensors, second: str, block_size: int | None = None
    ) -> tuple[Tensor, Tensor]:
        tensors = {name: each.detach() for name, each in tensors.items()}  # a trace may be replayed with gradients on
        options = options._replace(fp8="e4m3", power_of_two=self.scaling.power_of_two, block_size=block_size)
        data, other = compute_or_show(Request(options, tensors, ("y", second))).values()
        return data, other

    def normalised(self, options: Options, tensors: Tensors, known: Tensor | None, parallel: Parallel) -> Fp8:
        if not has_row_scales(self.arch):
            return super().normalised(options, tensors, known, parallel)
        data, scale = self._fp8_norm(options, tensors, "scale_out")
        if not parallel.overlaps_gather:
            data, scale = (each.wait() for each in [parallel.gather(data), parallel.gather(scale)])
        return Fp8(data, None, scale, None)

    def with_everyones(self, operand: Fp8, everyone: Tensor, forms: Forms) -> Fp8:
        operand = operand._replace(by_rows=everyone)
        return operand.with_columns() if forms.by_columns else operand

    def weight(self, slot: str, weight: Tensor, forms: Forms) -> Fp8:
        if (scale := self.stored_scales.get(slot)) is not None:
            if not self.has_blocks:
                found = Fp8(weight.detach().to(E4M3), None, scale, scale)
                return found.with_columns() if forms.by_columns else found
            return self.operand(slot, restored(weight, scale, self.dtype), forms)
        if self.kept is None:
            return self.operand(slot, weight, forms)
        if (slot, self.scaling) not in self.kept:
            self.kept[slot, self.scaling] = self.operand(slot, weight, BOTH)
        return self.kept[slot, self.scaling]

    def operand(self, slot: str, matrix: Tensor, forms: Forms, group: "Group | None" = None) -> Fp8:
        largest = largest_magnitude(matrix)
        if group is not None:
            dist.all_reduce(largest := largest.nan_to_num(torch.inf, torch.inf), dist.ReduceOp.MAX, group)
        return quantize(matrix, self._format(slot), forms, "current", largest, self.scaling.power_of_two)[0]

    def _gemm(
        self, number: int, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None = None
    ) -> Fp8Gemm:
        """a times b transposed. Those with a scale for each row write only bfloat16, so all forward GEMMs do."""
        writes, is_fast = self.dtype if number else torch.bfloat16, self.scaling.is_fast[number]
        return Fp8Gemm(
            a,
            b.t(),
            a_scale,
            self._scales_of_b(a_scale, b, b_scale),
            writes,
            self.dtype,
            is_fast,
            bias,
            self.has_blocks,
        )

    def _scales_of_b(self, a_scale: Tensor, b: Tensor, scale: Tensor) -> Tensor:
        """If one side is scaled by rows, the other must be too."""
        return scale.expand(1, len(b)).contiguous() if a_scale.ndim else scale

    def output(self, inputs: Fp8, weight: Fp8, bias: Tensor | None) -> Fp8Gemm:
        return self._gemm(0, inputs.by_rows, inputs.scale, weight.by_rows, weight.scale, bias)

    def input_gradient(self, doutput: Fp8, weight: Fp8) -> Fp8Gemm:
        return self._gemm(1, doutput.by_rows, doutput.scale, weight.by_columns, weight.column_scale)

    def weight_gradient(self, doutput: Fp8, inputs: Fp8) -> Fp8Gemm:
        return self._gemm(2, doutput.by_columns, doutput.column_scale, inputs.by_columns, inputs.column_scale)


class Delayed(Current):
    """The scales are known beforehand, so the norm and the activation write FP8 and their amax in one pass."""

    def begin(self, amaxes: Amaxes, scales: Tensor, is_recomputation: bool) -> None:
        # A GEMM needs each scale aligned.
        self.scales = dict(zip(SLOTS, scales[:, None].repeat(1, 4)[:, 0], strict=True))
        self.amaxes, self.records_forward = amaxes, not is_recomputation

    def end_forward(self) -> None:
        self.records_forward = False

    def _recorded(self, slot: str, data: Tensor, largest: Tensor) -> Fp8:
        if self.records_forward or slot.endswith("gradient"):
            self.amaxes.record(slot, largest)
        return Fp8(data, None, self.scales[slot], self.scales[slot])

    def normalised(self, options: Options, tensors: Tensors, known: Tensor | None, parallel: Parallel) -> Fp8:
        data, largest = self._fp8_norm(options, {**tensors, "scale": self.scales["fc1_input"]}, "amax")
        return self._recorded("fc1_input", data if parallel.overlaps_gather else parallel.gather(data).wait(), largest)

    def activated(self, activation: Activation, hidden: Tensor) -> Fp8:
        return self._recorded("fc2_input", *activation.quantized(hidden, self.scales["fc2_input"]))

    def through(
        self, activation: Activation, hidden: Tensor, doutput: Tensor, needs: Collection[str]
    ) -> tuple[Fp8, Fp8, Tensor]:
        scales = [self.scales["fc1_gradient"], self.scales["fc2_input"]]
        wants = [name in needs for name in ("fc1_weight", "fc2_weight", "fc1_bias")]
        by_rows, by_columns, activated, sums, largest = quantized_backward(
            activation, hidden, doutput, scales, self._format("fc1_gradient"), wants
        )
        dhidden = self._recorded("fc1_gradient", by_rows, largest)._replace(by_columns=by_columns)
        return Fp8(None, activated, None, scales[1]), dhidden, sums

    def operand(self, slot: str, matrix: Tensor | Fp8, forms: Forms, group: "Group | None" = None) -> Fp8:
        if isinstance(matrix, Fp8):
            return matrix
        found, largest = quantize(matrix, self._format(slot), forms, "delayed", self.scales[slot])
        return self._recorded(slot, found.by_rows, largest)._replace(by_columns=found.by_columns)


class Blocks(Current):
    has_blocks = True

    def normalised(self, options: Options, tensors: Tensors, known: Tensor | None, parallel: Parallel) -> Fp8:
        if parallel.splits_sequence:  # each rank's scales would have to be laid out again
            return Precision.normalised(self, options, tensors, known, parallel)
        data, scale = self._fp8_norm(options, tensors, "scale_out", block_size=BLOCK)
        return Fp8(data, None, scale, None)

    def operand(self, slot: str, matrix: Tensor, forms: Forms, group: "Group | None" = None) -> Fp8:
        how: How = "squares" if slot.endswith("weight") else "strips"
        return quantize(matrix, self._format(slot), forms, how, None, self.scaling.power_of_two)[0]

    def _scales_of_b(self, a_scale: Tensor, b: Tensor, scale: Tensor) -> Tensor:
        """cuBLAS reads a row of squares' scales in fours. Where they do not come out even, each strip gets one."""
        if len(scale) < len(b) and scale.shape[1] % 4:
            return scale.t().repeat_interleave(BLOCK, 1)
        return scale.t()


def precision_for(x: Tensor, dtype: torch.dtype, scaling: Scaling | None, sizes: Mapping[str, int]) -> Any:
    """`sizes` names those that the GEMMs contract over."""
    if scaling is None:
        return Plain(dtype)
    if not has_kernels(x):
        raise RuntimeError(f"FP8 needs an NVIDIA GPU of sm_89 or later; inp is on {x.device}")
    if (arch := devices.device(x.get_device()).limits.arch) < 89:
        raise RuntimeError(f"FP8 needs a GPU of sm_89 or later; {x.device} is sm_{arch}")
    if dtype == torch.float64:
        raise TypeError("FP8 needs float16, bfloat16 or float32 activations; inp has dtype torch.float64")
    if scaling.kind == "block" and (arch != 90 or torch.__version__ < "2.9"):
        raise RuntimeError(f"Float8BlockScaling needs sm_90 and torch 2.9; these are sm_{arch} and {torch.__version__}")
    multiple = BLOCK if scaling.kind == "block" else _MULTIPLE
    for name, size in sizes.items():
        if size % multiple:
            raise ValueError(f"{name} is {size}; FP8 needs a multiple of {multiple}")
    return {"current": Current, "delayed": Delayed, "block": Blocks}[scaling.kind](dtype, scaling, arch)
