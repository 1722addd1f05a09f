"""The types of the array functions' arguments."""

from typing import TypeAlias

# An array of any kind, or None where that is allowed. The kinds share no class, and each is told by what it offers.
AnyArray: TypeAlias = object
# A dtype of NumPy, CuPy, JAX or torch, a scalar type, or a name.
DType: TypeAlias = object
Axis: TypeAlias = int | tuple[int, ...] | None
