"""Putting a loaded model's norms on our kernels. Pickles name `_blank`, `Entry` and `PatchReport` by this path."""

from .patched import _blank
from .report import Entry, PatchReport
from .swap import patch, unpatch

__all__ = ["Entry", "PatchReport", "_blank", "patch", "unpatch"]
