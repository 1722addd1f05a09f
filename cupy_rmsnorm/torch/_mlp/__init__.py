"""Norm, fc1, activation, fc2 as one module. Nothing else in the package imports this."""

from ._module import LayerNormMLP
from ._precision import fp8_autocast

__all__ = ["LayerNormMLP", "fp8_autocast"]
