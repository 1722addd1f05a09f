"""E8M0 scales are bytes to the kernels. Torch has had a dtype for them since 2.7, which its GEMMs ask for."""

import sys
from typing import Any


def as_e8m0(scales: Any) -> Any:
    """Anything but a torch tensor of bytes is returned as it is."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(scales, torch.Tensor) and scales.dtype == torch.uint8:
        return scales.view(getattr(torch, "float8_e8m0fnu", torch.uint8))
    return scales


def as_bytes(scales: Any) -> Any:
    """Anything but a torch tensor of that dtype is returned as it is."""
    torch = sys.modules.get("torch")
    if (
        torch is not None
        and isinstance(scales, torch.Tensor)
        and scales.dtype == getattr(torch, "float8_e8m0fnu", None)
    ):
        return scales.view(torch.uint8)
    return scales
