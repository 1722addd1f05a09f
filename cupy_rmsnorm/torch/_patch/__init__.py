"""Putting a loaded model's norms on our kernels. Pickles name `_blank` and the report's classes by this path."""

from .patched import _blank
from .report import Entry, Ledger, PatchReport, Record
from .swap import patch, unpatch

__all__ = ["Entry", "Ledger", "PatchReport", "Record", "_blank", "patch", "unpatch"]
