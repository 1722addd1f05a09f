"""Norm, fc1, activation, fc2 as one module. Nothing else in the package imports this."""

from ._context import fp8_autocast
from ._module import LayerNormMLP

__all__ = ["LayerNormMLP", "fp8_autocast"]
