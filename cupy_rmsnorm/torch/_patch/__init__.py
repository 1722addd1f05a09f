"""`patch`, `unpatch` and the report: putting a loaded model's norms and blocks on our kernels."""

from .._stored import old_names_of
from .report import PatchReport
from .swap import patch, unpatch

__all__ = ["PatchReport", "patch", "unpatch"]
__getattr__ = old_names_of(__name__)
