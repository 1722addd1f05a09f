"""The steps that can be fused into a norm. Each file states one step's operands, checks, arithmetic and costs."""

from collections.abc import Collection

from ..options import Options
from .activation import ActivationAfter
from .base import FusedStep
from .fp8 import Quantization
from .gate import Gate
from .modulation import Modulation
from .residual import Residual
from .rotation import Rotation
from .sharing import Sharing

# In the order in which they apply.
STEPS: tuple[FusedStep, ...] = (
    Residual(),
    Gate(),
    Rotation(),
    Modulation(),
    ActivationAfter(),
    Sharing(),
    Quantization(),
)


def steps_in(options: Options, names: Collection[str]) -> list[FusedStep]:
    """Those of a call with these operands, in either direction."""
    return [step for step in STEPS if step.brought_by(options, names)]
