"""An MLP's activations: their settings, and their formulas for any array library."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from .options import one_of

Glu = Literal["silu", "sigmoid", "relu", "srelu", "gelu", "gelu_tanh", "qgelu"]
# The kernels' names follow Transformer Engine, whose "gelu" is the tanh form.
_CURVES_OF_GLUS = {"gelu": "exactgelu", "gelu_tanh": "gelu"}


class ActivationSettings(NamedTuple):
    """curve(a), or gated, curve(a) · (b + linear_offset). `limit` caps a and clamps b."""

    curve: str
    gated: bool
    alpha: float = 1.702  # qgelu's steepness
    limit: float = math.inf
    linear_offset: float = 0.0
    stepwise: bool = False  # the curve is rounded before it is multiplied, as in eager code


def checked_glu(glu: object) -> ActivationSettings | None:
    name = one_of("glu", glu, (None, *get_args(Glu)))
    return name and ActivationSettings(_CURVES_OF_GLUS.get(name, name), gated=True, stepwise=True)


def numpy_erf(a: Any) -> Any:
    return np.vectorize(math.erf, otypes=[a.dtype])(a)


def curve_at(a: Any, activation: ActivationSettings, exp: Callable[[Any], Any], erf: Callable[[Any], Any]) -> Any:
    """For a float32 or float64 array, with its library's two functions."""

    def sigmoid(z: Any) -> Any:
        return 1 / (1 + exp(-z))

    curves: dict[str, Callable[[], Any]] = {
        "silu": lambda: a * sigmoid(a),
        "sigmoid": lambda: sigmoid(a),
        "relu": lambda: a.clip(0, None),
        "srelu": lambda: a.clip(0, None) ** 2,
        "exactgelu": lambda: 0.5 * a * (1 + erf(a * math.sqrt(0.5))),
        "gelu": lambda: a * sigmoid(math.sqrt(8 / math.pi) * (a + 0.044715 * a * a * a)),
        "qgelu": lambda: a * sigmoid(activation.alpha * a),
    }
    return curves[activation.curve]()
