"""The FP8 recipes, with Transformer Engine's names and fields."""

import ast
import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor

from ..._help.blocks import RECIPES
from ..._help.docstrings import documented
from ..._spec.options import one_of


class _Largest(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    """HYBRID is e4m3 for activations and weights, and e5m2 for gradients. A value is the largest number of each."""

    E4M3 = _Largest(448, 448)
    E5M2 = _Largest(57344, 57344)
    HYBRID = _Largest(448, 57344)


@documented(RECIPES)
class MMParams(NamedTuple):
    """How one GEMM of a recipe adds."""

    use_split_accumulator: bool = True


_FAST, _SPLIT = MMParams(use_split_accumulator=False), MMParams(use_split_accumulator=True)


class Scaling(NamedTuple):
    """What the GEMMs need to know of a recipe. Exported programs store it."""

    kind: Literal["current", "delayed", "delayed_calibration", "block", "mx"]
    has_wide_gradients: bool  # e5m2
    power_of_two: bool = False
    is_fast: tuple[bool, ...] = (True, False, False)  # the short accumulator: forward, and for each gradient


@functools.lru_cache(maxsize=64)
def read_scaling(text: str | None) -> Scaling | None:
    return Scaling(*ast.literal_eval(text)) if text else None


def refuse(**unimplemented: object) -> None:
    for name, value in unimplemented.items():
        if value not in (None, False):
            raise NotImplementedError(f"{name} is {value!r}; only its default is implemented")


class Recipe:
    """`fp8_dpa` and `fp8_mha` concern attention, which is not here, and change nothing."""

    fp8_format: Format
    backward_override: str | None

    def __post_init__(self) -> None:
        refuse(backward_override=self.backward_override)
        if self.fp8_format not in (Format.E4M3, Format.HYBRID):
            raise ValueError(f"fp8_format is {self.fp8_format!r}; it must be Format.E4M3 or Format.HYBRID")

    def scaling(self) -> Scaling:
        raise NotImplementedError

    @classmethod
    def delayed(cls) -> bool:
        return issubclass(cls, DelayedScaling)

    @classmethod
    def float8_current_scaling(cls) -> bool:
        return issubclass(cls, Float8CurrentScaling)

    @classmethod
    def float8_per_tensor_scaling(cls) -> bool:
        return issubclass(cls, (DelayedScaling, Float8CurrentScaling))

    @classmethod
    def float8_block_scaling(cls) -> bool:
        return issubclass(cls, Float8BlockScaling)

    @classmethod
    def mxfp8(cls) -> bool:
        return issubclass(cls, MXFP8BlockScaling)

    @classmethod
    def nvfp4(cls) -> bool:
        return False

    @classmethod
    def custom(cls) -> bool:
        return False


@documented(RECIPES)
@dataclasses.dataclass
class Float8CurrentScaling(Recipe):
    """The default recipe, which takes each tensor's scale from its present values."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = _FAST
    fp8_gemm_dgrad: MMParams = _SPLIT
    fp8_gemm_wgrad: MMParams = _SPLIT
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def scaling(self) -> Scaling:
        gemms = self.fp8_gemm_fprop, self.fp8_gemm_dgrad, self.fp8_gemm_wgrad
        is_fast = tuple([not each.use_split_accumulator for each in gemms])
        return Scaling("current", self.fp8_format is Format.HYBRID, bool(self.use_power_2_scales), is_fast)


@documented(RECIPES)
@dataclasses.dataclass
class DelayedScaling(Recipe):
    """A recipe that takes each tensor's scale from its largest magnitudes in earlier steps."""

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: Literal["max", "most_recent"] | Callable[..., Tensor] = "max"
    scaling_factor_compute_algo: Callable[..., Tensor] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.amax_history_len, int) or self.amax_history_len < 1:
            raise ValueError(f"amax_history_len is {self.amax_history_len!r}; it must be a positive int")
        if not callable(self.amax_compute_algo):
            one_of("amax_compute_algo", self.amax_compute_algo, ("max", "most_recent"))

    def scaling(self) -> Scaling:
        return Scaling("delayed", self.fp8_format is Format.HYBRID)


@documented(RECIPES)
@dataclasses.dataclass
class Float8BlockScaling(Recipe):
    """A recipe with a scale for each 1 × 128 of an activation or a gradient, and for each 128 × 128 of a weight."""

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = _SPLIT
    fp8_gemm_dgrad: MMParams = _SPLIT
    fp8_gemm_wgrad: MMParams = _SPLIT
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name.endswith("_dim") and value != field.default:
                raise NotImplementedError(f"{field.name} is {value!r}; only its default is implemented")
            if field.name.startswith("fp8_gemm") and not value.use_split_accumulator:
                raise ValueError(f"{field.name} is {value!r}; block scaling needs use_split_accumulator")

    def scaling(self) -> Scaling:
        return Scaling("block", self.fp8_format is Format.HYBRID, not self.use_f32_scales, (False, False, False))


@documented(RECIPES, margin="changes nothing, as in Transformer Engine.")
@dataclasses.dataclass
class MXFP8BlockScaling(Recipe):
    """A recipe with a power of two for each 32 values that a GEMM sums over. It is fast only on Blackwell."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    enable_2d_quantization: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse(enable_2d_quantization=self.enable_2d_quantization)

    def scaling(self) -> Scaling:
        return Scaling("mx", self.fp8_format is Format.HYBRID, False, (False, False, False))


def get_default_recipe() -> Float8CurrentScaling:
    """The recipe that `autocast` takes if it is given none.

    Returns:
        Current scaling, on every GPU.
    """
    return Float8CurrentScaling()


_DEFAULT = get_default_recipe()


def checked_recipe(name: str, recipe: object) -> Recipe:
    if recipe is None or isinstance(recipe, Recipe):
        return _DEFAULT if recipe is None else recipe
    raise NotImplementedError(
        f"{name} is a {type(recipe).__name__}; it must be cupy_rmsnorm.torch.te's DelayedScaling, "
        "Float8CurrentScaling, Float8BlockScaling or MXFP8BlockScaling. NVFP4 is not implemented"
    )
