"""How the operands of the block's GEMMs are prepared: in the activations' dtype, or in FP8 by one of the recipes."""

import abc
import functools
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..._spec.options import Options
from .._dispatch.activation import Activation
from .._dispatch.elementwise import aligned
from .._dispatch.operators import compute_or_show
from .._dispatch.request import Request, Tensors
from ._delayed import SLOTS, Amaxes, StepScales
from ._fp8_activation import quantized_backward
from ._gemm import AnyGemm, Fp8Gemm, Gemm, Group, MxGemm
from ._kept import KeptWeights
from ._magnitudes import largest_magnitude, largest_of_parts, may_launch
from ._parallel import Parallel
from ._quantize import BLOCK, E4M3, MX_BLOCK, Forms, Fp8, How, quantize, restored
from ._quantized_weight import QuantizedWeight
from ._recipes import Scaling
from ._support import checked_arch, has_mx_gemms, has_row_scales

ROWS, COLUMNS = Forms(by_rows=True, by_columns=False), Forms(by_rows=False, by_columns=True)
BOTH = Forms(by_rows=True, by_columns=True)
Matrix = TypeVar("Matrix", Tensor, Fp8)  # as a GEMM reads it


class Precision(abc.ABC, Generic[Matrix]):
    """An operand, named as in SLOTS, is prepared once for the GEMMs that read its rows or columns."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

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
    def output(self, inputs: Matrix, weight: Matrix, bias: Tensor | None) -> AnyGemm: ...

    @abc.abstractmethod
    def input_gradient(self, doutput: Matrix, weight: Matrix) -> AnyGemm: ...

    @abc.abstractmethod
    def weight_gradient(self, doutput: Matrix, inputs: Matrix) -> AnyGemm: ...


class Plain(Precision[Tensor]):
    """GEMMs in the activations' own dtype."""

    def with_everyones(self, operand: Tensor, everyone: Tensor, forms: Forms) -> Tensor:
        return everyone

    def weight(self, slot: str, weight: Tensor, forms: Forms) -> Tensor:
        return restored(*weight.parts(), self.dtype) if isinstance(weight, QuantizedWeight) else weight.to(self.dtype)

    def operand(self, slot: str, matrix: Tensor, forms: Forms, group: "Group | None" = None) -> Tensor:
        return matrix

    def output(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Gemm:
        return Gemm(inputs, weight.t(), None if bias is None else bias.to(self.dtype))

    def input_gradient(self, doutput: Tensor, weight: Tensor) -> Gemm:
        return Gemm(doutput, weight)

    def weight_gradient(self, doutput: Tensor, inputs: Tensor) -> Gemm:
        return Gemm(doutput.t(), inputs)


def _largest_finite(matrix: Tensor) -> Tensor:
    return largest_magnitude(matrix.nan_to_num(0, 0, 0))


class Calibrating(Plain):
    """Delayed scaling takes note of forward's magnitudes, but nothing is quantised."""

    def begin(self, amaxes: Amaxes, scales: StepScales, is_recomputation: bool) -> None:
        self.amaxes, self.records = amaxes, not is_recomputation

    def end_forward(self) -> None:
        self.records = False

    def weight(self, slot: str, weight: Tensor, forms: Forms) -> Tensor:
        return self.operand(slot, super().weight(slot, weight, forms), forms)

    def operand(self, slot: str, matrix: Tensor, forms: Forms, group: "Group | None" = None) -> Tensor:
        if self.records:
            self.amaxes.record(slot, _largest_finite(matrix))
        return matrix


class Current(Precision[Fp8]):
    """FP8 with scales from the values at hand. Quantised weights are kept in `kept`, if that is set, and reused."""

    kept: KeptWeights | None = None
    has_blocks = False

    def __init__(self, dtype: torch.dtype, scaling: Scaling, arch: int) -> None:
        super().__init__(dtype)
        self.scaling, self.arch = scaling, arch

    def _format(self, slot: str) -> torch.dtype:
        return torch.float8_e5m2 if slot.endswith("gradient") and self.scaling.has_wide_gradients else E4M3

    def _fp8_norm(self, options: Options, tensors: Tensors, second: str, **blocks: Any) -> tuple[Tensor, Tensor]:
        """However x lies, the GEMM needs the FP8 values row by row."""
        tensors = {name: each.detach() for name, each in tensors.items()}  # a trace may be replayed with gradients on
        options = options._replace(fp8="e4m3", power_of_two=self.scaling.power_of_two, y_order=(0, 1), **blocks)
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
        stored = weight.parts() if isinstance(weight, QuantizedWeight) else None
        if stored is not None and not self.has_blocks:
            found = Fp8(stored[0], None, stored[1], stored[1])
            return found.with_columns() if forms.by_columns else found

        def quantized(forms: Forms) -> Fp8:
            return self.operand(slot, weight if stored is None else restored(*stored, self.dtype), forms)

        if self.kept is None or stored is not None:
            return quantized(forms)
        return self.kept.get((slot, self.scaling), lambda: quantized(BOTH))

    def operand(self, slot: str, matrix: Tensor, forms: Forms, group: "Group | None" = None) -> Fp8:
        if group is None:
            matrix = aligned(matrix) if may_launch(matrix) else matrix  # so that one copy serves both kernels
            largest = largest_of_parts(matrix)
        else:
            largest = largest_magnitude(matrix).nan_to_num(torch.inf, torch.inf)
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        return quantize(matrix, self._format(slot), forms, "current", largest, self.scaling.power_of_two)[0]

    def _gemm(
        self, number: int, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None = None
    ) -> AnyGemm:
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

    def output(self, inputs: Fp8, weight: Fp8, bias: Tensor | None) -> AnyGemm:
        return self._gemm(0, inputs.by_rows, inputs.scale, weight.by_rows, weight.scale, bias)

    def input_gradient(self, doutput: Fp8, weight: Fp8) -> AnyGemm:
        return self._gemm(1, doutput.by_rows, doutput.scale, weight.by_columns, weight.column_scale)

    def weight_gradient(self, doutput: Fp8, inputs: Fp8) -> AnyGemm:
        return self._gemm(2, doutput.by_columns, doutput.column_scale, inputs.by_columns, inputs.column_scale)


class Delayed(Current):
    """The scales are known beforehand, so the norm and the activation write FP8 and their amax in one pass.

    A matrix that may have no history yet is first computed unquantised, so that its values can give its scale.
    """

    def begin(self, amaxes: Amaxes, scales: StepScales, is_recomputation: bool) -> None:
        self.scales = dict(zip(SLOTS, scales.values.unbind(), strict=True))
        self.step, self.amaxes, self.records_forward = scales, amaxes, not is_recomputation

    def _measure(self, slot: str, matrix: Tensor, group: "Group | None" = None) -> None:
        """The ranks of `group` gather each other's FP8 values, and so need the same scale."""
        largest = _largest_finite(matrix)
        if group is not None:
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        self.scales[slot] = self.amaxes.first_scale(self.step, slot, largest)

    def end_forward(self) -> None:
        self.records_forward = False

    def _recorded(self, slot: str, data: Tensor, largest: Tensor) -> Fp8:
        if self.records_forward or slot.endswith("gradient"):
            self.amaxes.record(slot, largest)
        return Fp8(data, None, self.scales[slot], self.scales[slot])

    def normalised(self, options: Options, tensors: Tensors, known: Tensor | None, parallel: Parallel) -> Fp8:
        if "fc1_input" in self.step.without_history:
            y = compute_or_show(Request(options, tensors, ("y",)))["y"] if known is None else known
            self._measure("fc1_input", y, parallel.group if parallel.splits_sequence else None)
        data, largest = self._fp8_norm(options, {**tensors, "scale": self.scales["fc1_input"]}, "amax")
        return self._recorded("fc1_input", data if parallel.overlaps_gather else parallel.gather(data).wait(), largest)

    def activated(self, activation: Activation, hidden: Tensor) -> Fp8:
        if "fc2_input" in self.step.without_history:
            self._measure("fc2_input", activation.forward(hidden))
        return self._recorded("fc2_input", *activation.quantized(hidden, self.scales["fc2_input"]))

    def through(
        self, activation: Activation, hidden: Tensor, doutput: Tensor, needs: Collection[str]
    ) -> tuple[Fp8, Fp8, Tensor]:
        if "fc1_gradient" in self.step.without_history:
            self._measure("fc1_gradient", activation.backward([hidden], doutput)[1])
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
        if slot in self.step.without_history:
            self._measure(slot, matrix, group)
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


class Microscaled(Current):
    """MXFP8. Each form of an operand is quantised from the operand itself, in blocks along what its GEMM sums over."""

    has_blocks = True

    def normalised(self, options: Options, tensors: Tensors, known: Tensor | None, parallel: Parallel) -> Fp8:
        if parallel.splits_sequence:  # each rank's scales would have to be tiled again
            return Precision.normalised(self, options, tensors, known, parallel)
        data, scales = self._fp8_norm(options, tensors, "scale_out", block_size=MX_BLOCK, scale_format="e8m0_tiled")
        return Fp8(data, None, scales, None)

    def operand(self, slot: str, matrix: Tensor, forms: Forms, group: "Group | None" = None) -> Fp8:
        return quantize(matrix, self._format(slot), forms, "mx")[0]

    def _gemm(
        self, number: int, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None = None
    ) -> AnyGemm:
        if not has_mx_gemms(self.arch):
            _warn_of_dequantising(self.arch)
        return MxGemm(a, b, a_scale, b_scale, self.dtype, has_mx_gemms(self.arch), bias)


@functools.cache
def _warn_of_dequantising(arch: int) -> None:
    warnings.warn(
        f"MXFP8's GEMMs need sm_100 and torch 2.8; these are sm_{arch} and {torch.__version__}. The blocks multiply "
        "dequantised operands, which gives the recipe's numbers and is slower than no FP8 at all",
        stacklevel=2,
    )


def precision_for(x: Tensor, dtype: torch.dtype, scaling: Scaling | None, sizes: Mapping[str, int]) -> Any:
    """`sizes` names those that the GEMMs contract over."""
    if scaling is None:
        return Plain(dtype)
    if scaling.kind == "delayed_calibration":
        return Calibrating(dtype)
    kinds = {"current": Current, "delayed": Delayed, "block": Blocks, "mx": Microscaled}
    return kinds[scaling.kind](dtype, scaling, checked_arch(x, dtype, scaling, sizes))
