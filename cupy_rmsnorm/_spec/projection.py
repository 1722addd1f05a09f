"""A norm with the linear layers that follow it: such a call's settings, operands and checks.

    y = norm(x);  output_i = y @ matrix_i.T + matrix_bias_i;  output_0 = activation(output_0, output_1) + addend

Every part but the first matrix is optional. Sizes may be torch's symbolic integers.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from .checks import checked_problem
from .curves import ActivationSettings
from .options import Options, from_text
from .problem import Problem
from .strides import Spec, dense

MOST_ROWS, MOST_MATRICES = 16, 3  # that one launch takes
NORMS_OPERANDS = ("x", "weight", "bias")
_T = TypeVar("_T")


class Projection(NamedTuple):
    """All that a call says besides its arrays."""

    norm: Options | None = None  # None where x is projected as it is
    activation: ActivationSettings | None = None
    returns_normalised: bool = False  # y is the last result
    rounds_before_bias: bool = False  # as `y @ matrix.T + bias` does. torch's `linear` rounds once

    @property
    def without_norm(self) -> "Projection":
        """What is left to do once y is known."""
        return self._replace(norm=None, returns_normalised=False)

    @property
    def text(self) -> str:
        """What `projection_from_text` reads. Exported programs store it, so the fields keep their names."""
        parts = {"norm": self.norm and self.norm.text, "activation": self.activation and self.activation._asdict()}
        return json.dumps({name: value for name, value in (self._asdict() | parts).items() if value})


@functools.lru_cache(maxsize=256)
def projection_from_text(text: str) -> Projection:
    given = json.loads(text)
    norm, activation = given.pop("norm", None), given.pop("activation", None)
    return Projection(norm and from_text(norm), activation and ActivationSettings(**activation), **given)


class Linear(NamedTuple):
    """The names of one layer's operands."""

    matrix: str
    bias: str


def linear(number: int) -> Linear:
    return Linear(f"matrices[{number}]", f"matrix_biases[{number}]")


def linears_in(operands: Mapping[str, object]) -> list[Linear]:
    return [each for each in map(linear, range(len(operands))) if each.matrix in operands]


def named_operands(
    x: _T, weight: _T | None, bias: _T | None, matrices: Sequence[_T], matrix_biases: Sequence[_T | None] | None
) -> dict[str, _T]:
    """Those that are present. Errors call them by these names."""
    if not matrices:
        raise ValueError("matrices is empty; it must be a matrix, or a sequence of them")
    if matrix_biases is not None and len(matrix_biases) != len(matrices):
        raise ValueError(
            f"matrix_biases has {len(matrix_biases)} entries; it must have one for each of the {len(matrices)} matrices"
        )
    operands = {"x": x, "weight": weight, "bias": bias}
    for number, matrix in enumerate(matrices):
        if matrix is None:
            raise TypeError(f"{linear(number).matrix} is None; it must be a matrix")
        operands[linear(number).matrix] = matrix
        operands[linear(number).bias] = matrix_biases[number] if matrix_biases else None
    return {name: each for name, each in operands.items() if each is not None or name == "x"}  # type: ignore[misc]


class ProjectionProblem(NamedTuple):
    """A checked call."""

    settings: Projection
    operands: Mapping[str, Spec]
    norm: Problem  # without a norm, one that leaves x as it is
    results: tuple[Spec, ...]  # the outputs, then y if it is returned

    @property
    def linears(self) -> list[Linear]:
        return linears_in(self.operands)

    @property
    def dtype(self) -> str:
        """That of y, of the matrices and of the results."""
        return self.norm.out_dtype


def checked_projection(
    settings: Projection, operands: Mapping[str, Spec], labels: Mapping[str, str], checks_dtypes: bool = True
) -> ProjectionProblem:
    """The layers' dtypes need no check where autocast is going to cast them."""
    x, x_label = operands["x"], labels.get("x", "x")
    if not x.shape:
        raise ValueError(f"{x_label} has no axes; its last must be the one that is normalised")
    of_norm = {name: operands[name] for name in NORMS_OPERANDS if name in operands}
    for name, spec in of_norm.items():
        if name != "x" and spec.shape != x.shape[-1:]:
            raise ValueError(f"{name} has shape {spec.shape}; {x_label} of shape {x.shape} needs {x.shape[-1:]}")
    norm = checked_problem(settings.norm or Options(skips_norm=True), of_norm, ("y",), labels)

    widths = [
        _checked_width(each, operands, norm.out_dtype if checks_dtypes else None, x_label)
        for each in linears_in(operands)
    ]
    if settings.activation and settings.activation.gated:
        if len(widths) != 2 or widths[0] != widths[1]:
            raise ValueError(f"glu needs two matrices with equally many outputs; those given have {widths}")
        widths.pop()
    outputs = [dense((*x.shape[:-1], width), norm.out_dtype) for width in widths]
    if "addend" in operands and [dense(operands["addend"].shape, operands["addend"].dtype)] != outputs:
        raise ValueError("addend must have the shape and the dtype of the one output")
    if settings.returns_normalised:
        outputs.append(dense(x.shape, norm.out_dtype))
    return ProjectionProblem(settings, operands, norm, tuple(outputs))


def _checked_width(names: Linear, operands: Mapping[str, Spec], dtype: str | None, x_label: str) -> int:
    """The number of the layer's outputs."""
    shape, matrix, bias = operands["x"].shape, operands[names.matrix], operands.get(names.bias)
    if len(matrix.shape) != 2 or matrix.shape[1] != shape[-1]:
        raise ValueError(
            f"{names.matrix} has shape {matrix.shape}; {x_label} of shape {shape} needs (outputs, {shape[-1]})"
        )
    if bias and bias.shape != matrix.shape[:1]:
        raise ValueError(f"{names.bias} has shape {bias.shape}; its matrix needs {matrix.shape[:1]}")
    for name, spec in zip(names, (matrix, bias), strict=True):
        if spec and dtype and spec.dtype != dtype:
            raise TypeError(f"{name} has dtype {spec.dtype}; it must be {x_label}'s, {dtype}")
    return matrix.shape[0]  # type: ignore[no-any-return]
