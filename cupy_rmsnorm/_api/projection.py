"""The norm with the linear layers that follow it."""

from collections.abc import Sequence
from typing import Any

from .._arrays.projection import project
from .._help.arrays import ARRAYS, PROJECTION
from .._help.docstrings import documented
from .._spec.curves import Glu, checked_glu
from .._spec.options import Rounding, checked_options
from .._spec.projection import Projection, named_operands
from .._spec.results import Array
from .annotations import AnyArray


# fmt: off
@documented(ARRAYS | PROJECTION)
def norm_linear(
    x: Array, weight: AnyArray, matrices: AnyArray | Sequence[AnyArray], *, bias: AnyArray = None,
    matrix_biases: AnyArray | Sequence[AnyArray] = None, glu: Glu | None = None, centered: bool = False,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: Rounding = "once",
) -> Array | tuple[Array, ...]:
    """A norm over the last axis, and the linear layers that read it. For up to 16 rows that is one launch.

        y = rms_norm(x, weight, bias), or with `centered` layer_norm(x, weight, bias)
        output = y @ matrix.T + matrix_bias, for each matrix
        with `glu`: output = act(first output) · second output

    Each step is rounded to x's dtype. More rows take our norm and then CuPy's product, or NumPy's on the host.

    Returns:
        One array of the shape (..., outputs) for one matrix or with `glu`, and otherwise a tuple with one for each
        matrix.

    Example:
        >>> import cupy as cp, cupy_rmsnorm
        >>> x, matrix = cp.asarray([[1.0, 7.0]]), cp.asarray([[10.0, 0.0], [5.0, 5.0]])
        >>> cupy_rmsnorm.norm_linear(x, None, matrix).round(3).tolist()
        [[2.0, 8.0]]
    """
    settings, operands = described(
        x, weight, matrices, bias=bias, matrix_biases=matrix_biases, glu=glu, centered=centered, eps=eps,
        weight_offset=weight_offset, rounding=rounding,
    )
    return as_asked(project(settings, operands), matrices, glu)  # type: ignore[no-any-return]
# fmt: on


def described(
    x: object, weight: object, matrices: object, bias: object, matrix_biases: object, glu: object, **options: object
) -> tuple[Projection, dict[str, object]]:
    """The settings and the operands of `norm_linear`'s arguments."""
    settings = Projection(checked_options(**options), checked_glu(glu), rounds_before_bias=True)
    biases = None if matrix_biases is None else _listed(matrix_biases)
    return settings, named_operands(x, weight, bias, _listed(matrices), biases)


def as_asked(outputs: Sequence[Any], matrices: object, glu: object) -> Any:
    return tuple(outputs) if isinstance(matrices, (list, tuple)) and glu is None else outputs[0]


def _listed(given: object) -> Sequence[object]:
    return given if isinstance(given, (list, tuple)) else [given]
