"""One of the block's matrix products, which may run alone, into a gradient, or overlapped with a collective."""

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._spec.e8m0 import as_e8m0
from .._dispatch.elementwise import aligned
from .._dispatch.internals import is_watched
from ._internals import scaled_mm, symmetric_operator, symmetric_scaling
from ._quantize import mx_restored, untiled

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Group: TypeAlias = "ProcessGroup"  # which a build of torch may lack
NO_OVERLAP = "torch's overlapped GEMMs have no block scaling"


def _has_wide_output(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether addmm can add a product of this dtype into float32."""
    if device.type != "cuda" or not hasattr(torch.ops.aten.addmm, "dtype_out"):  # torch 2.8
        return False
    if dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return dtype == torch.float16 and not torch.backends.cuda.matmul.allow_fp16_accumulation


def _put(product: Tensor, into: Tensor, overwrite: bool) -> None:
    if overwrite:
        into.copy_(product)
    else:
        into.add_(product)


class Gemm(NamedTuple):
    """a @ b + bias."""

    a: Tensor
    b: Tensor
    bias: Tensor | None = None

    def run(self) -> Tensor:
        return torch.mm(self.a, self.b) if self.bias is None else torch.addmm(self.bias, self.a, self.b)

    def add_into(self, into: Tensor, overwrite: bool) -> None:
        a, b, beta = self.a, self.b, 0 if overwrite else 1
        if into.dtype == a.dtype:
            into.addmm_(a, b, beta=beta)
        elif into.dtype == torch.float32 and _has_wide_output(a.dtype, into.device):
            torch.addmm(into, a, b, out_dtype=into.dtype, beta=beta, out=into)
        else:
            _put(self.run(), into, overwrite)

    def after_gather(self, group: Group) -> tuple[Tensor, Tensor]:
        """Every rank's a, and the product of that."""
        operator = symmetric_operator("fused_all_gather_matmul", group)
        everyone, (product,) = operator(self.a.contiguous(), [self.b], 0, group.group_name)
        return everyone, product if self.bias is None else product.add_(self.bias)

    def then_scatter(self, group: Group) -> Tensor:
        """This rank's rows of the sum over the ranks. It has no bias."""
        return symmetric_operator("fused_matmul_reduce_scatter", group)(self.a, self.b, "sum", 0, group.group_name)  # type: ignore[no-any-return]


class Fp8Gemm(NamedTuple):
    """(a · a_scale) @ (b · b_scale) + bias, which the GEMM writes in one dtype and the caller gets in another."""

    a: Tensor
    b: Tensor
    a_scale: Tensor
    b_scale: Tensor
    writes: torch.dtype
    dtype: torch.dtype
    is_fast: bool
    bias: Tensor | None = None
    has_blocks: bool = False

    def run(self) -> Tensor:
        a, b, a_scale, rows = self.a, self.b, self.a_scale, len(self.a)
        if 0 in a.shape:
            return a.new_zeros(rows, b.shape[1], dtype=self.dtype)
        if self.has_blocks and (more := -rows % 4):  # cuBLAS needs that
            a = F.pad(a.view(torch.uint8), (0, 0, 0, more)).view(a.dtype)
            a_scale = F.pad(a_scale.t(), (0, more)).t()
        bias = None if self.has_blocks else self._aligned_bias()
        product = scaled_mm(a, b, a_scale, self.b_scale, bias=bias, out_dtype=self.writes, use_fast_accum=self.is_fast)
        product = product[:rows] if len(a) > rows else product
        return (product.add_(self.bias) if self.has_blocks and self.bias is not None else product).to(self.dtype)

    def _aligned_bias(self) -> Tensor | None:
        """A trace cannot tell where a later call's bias will lie, so it always has the copy."""
        if self.bias is None:
            return None
        return self.bias.to(self.writes, copy=True) if is_watched() else aligned(self.bias.to(self.writes))

    def add_into(self, into: Tensor, overwrite: bool) -> None:
        _put(self._replace(writes=torch.float32, dtype=torch.float32).run(), into, overwrite)

    def after_gather(self, group: Group) -> tuple[Tensor, Tensor]:
        of_a, of_b = symmetric_scaling(self.a_scale), symmetric_scaling(self.b_scale)
        result_scales = () if of_a else ([None],)  # torch dropped this argument when it added those
        everyone, (product,) = symmetric_operator("fused_all_gather_scaled_matmul", group)(
            self.a, [self.b], self.a_scale, *of_a, [self.b_scale], *of_b, 0, group.group_name, [self._aligned_bias()],
            *result_scales, [self.writes], [self.is_fast],
        )  # fmt: skip
        return everyone, product.to(self.dtype)

    def then_scatter(self, group: Group) -> Tensor:
        mine: Tensor = symmetric_operator("fused_scaled_matmul_reduce_scatter", group)(
            self.a, self.b, self.a_scale, *symmetric_scaling(self.a_scale), self.b_scale,
            *symmetric_scaling(self.b_scale), "sum", 0, 0, group.group_name, [len(self.a), self.b.shape[1]],
            out_dtype=self.writes, use_fast_accum=self.is_fast,
        )  # fmt: skip
        return mine.to(self.dtype)


class MxGemm(NamedTuple):
    """a @ b.t() + bias, where each has an E8M0 scale for every 32 values of a row, in tiles."""

    a: Tensor
    b: Tensor
    a_scales: Tensor
    b_scales: Tensor
    dtype: torch.dtype
    is_native: bool  # otherwise the operands are dequantised
    bias: Tensor | None = None

    def run(self) -> Tensor:
        if self.is_native and self.a.numel():
            scales = as_e8m0(self.a_scales), as_e8m0(self.b_scales)
            product = scaled_mm(self.a, self.b.t(), *scales, out_dtype=self.dtype)
        else:
            product = self._dequantised().run()
        return (product if self.bias is None else product.add_(self.bias)).to(self.dtype)

    def _dequantised(self) -> Gemm:
        exact = torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float32  # float16 has too little range
        pairs = (self.a, self.a_scales), (self.b, self.b_scales)
        a, b = (mx_restored(data, untiled(scales, *data.shape), exact) for data, scales in pairs)
        return Gemm(a, b.t())

    def add_into(self, into: Tensor, overwrite: bool) -> None:
        if self.is_native:
            _put(self._replace(dtype=torch.float32).run(), into, overwrite)
        else:
            self._dequantised().add_into(into, overwrite)

    def after_gather(self, group: Group) -> tuple[Tensor, Tensor]:
        raise NotImplementedError(NO_OVERLAP)

    def then_scatter(self, group: Group) -> Tensor:
        raise NotImplementedError(NO_OVERLAP)


AnyGemm = Gemm | Fp8Gemm | MxGemm
