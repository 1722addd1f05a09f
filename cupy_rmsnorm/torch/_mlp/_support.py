"""What a GPU and a build of torch can do in FP8."""

import sys
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from ..._help.docstrings import documented
from ..._runtime import devices
from .._dispatch.kernels import has_kernels
from ._quantize import BLOCK, MX_BLOCK
from ._recipes import Scaling

_LEAST_ARCH = 89
_MULTIPLES = {"current": 16, "delayed": 16, "block": BLOCK, "mx": MX_BLOCK}  # of every size in a GEMM


@documented({}, return_reason="also returns why it cannot.")
def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether the current GPU can run current and delayed scaling.

    Returns:
        A bool, or with `return_reason` that and a text, which is empty if it can.
    """
    reason = ""
    if not torch.cuda.is_available() or torch.version.hip is not None:
        reason = "FP8 needs an NVIDIA GPU, and torch finds none"
    elif (arch := devices.device(torch.cuda.current_device()).limits.arch) < _LEAST_ARCH:
        reason = f"FP8 needs a GPU of sm_{_LEAST_ARCH} or later; this one is sm_{arch}"
    return (not reason, reason) if return_reason else not reason


def has_row_scales(arch: int) -> bool:
    """Whether torch has an FP8 GEMM with a scale for each row. Where it has not, each tensor gets one scale."""
    since = "2.7" if arch < 120 else "2.8"
    return sys.platform != "win32" and (arch == 90 or torch.__version__ >= since)


def has_mx_gemms(arch: int) -> bool:
    return arch >= 100 and torch.__version__ >= "2.8"


def checked_arch(x: Tensor, dtype: torch.dtype, scaling: Scaling, sizes: Mapping[str, int]) -> int:
    """That of x's GPU, which must be able to run the recipe. `sizes` names those that the GEMMs contract over."""
    if not has_kernels(x):
        raise RuntimeError(f"FP8 needs an NVIDIA GPU of sm_{_LEAST_ARCH} or later; inp is on {x.device}")
    if (arch := devices.device(x.get_device()).limits.arch) < _LEAST_ARCH and scaling.kind != "mx":
        raise RuntimeError(f"FP8 needs a GPU of sm_{_LEAST_ARCH} or later; {x.device} is sm_{arch}")
    if dtype == torch.float64:
        raise TypeError("FP8 needs float16, bfloat16 or float32 activations; inp has dtype torch.float64")
    if scaling.kind == "block":
        _check_block_gemms(arch, torch.version.cuda if x.is_cuda else None)
    multiple = _MULTIPLES[scaling.kind]
    for name, size in sizes.items():
        if size % multiple:
            raise ValueError(f"{name} is {size}; FP8 needs a multiple of {multiple}")
    return arch


def _check_block_gemms(arch: int, cuda: str | None) -> None:
    if arch != 90 or torch.__version__ < "2.9":
        raise RuntimeError(f"Float8BlockScaling needs sm_90 and torch 2.9; these are sm_{arch} and {torch.__version__}")
    if cuda is not None and TorchVersion(cuda) < "12.9":
        raise RuntimeError(
            f"Float8BlockScaling needs a torch that was built for CUDA 12.9 or later; this is for {cuda}"
        )
