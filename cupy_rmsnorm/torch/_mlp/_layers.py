"""LayerNormLinear and LayerNormMLP, with Transformer Engine's arguments in its order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from ..._help.blocks import BLOCKS
from ..._help.docstrings import documented
from ..._spec.options import checked_options, one_of
from .._dispatch.activation import Activation
from ._base import Base
from ._context import state
from ._gemm import Group
from ._parallel import checked_all_reduce
from ._parameters import Init
from ._recipes import refuse

_NORM = ("layer_norm_weight", "layer_norm_bias")
_MLP_ROLES = {name: name for name in (*_NORM, "fc1_weight", "fc1_bias", "fc2_weight", "fc2_bias")}
ActivationParams = Mapping[str, float] | tuple[Any, ...] | None


def _by_name(parameters: ActivationParams) -> dict[str, float] | None:
    """A tuple has pairs of a name and a value, or else values in Transformer Engine's order."""
    if parameters is None:
        return None
    if isinstance(parameters, Mapping) or all(isinstance(each, Sequence) for each in parameters):
        return dict(parameters)
    names = ("limit", "alpha", "glu_linear_offset")
    if len(parameters) > len(names):
        raise ValueError(f"activation_params is {parameters!r}; it may have only {', '.join(names)}, in that order")
    return dict(zip(names, parameters, strict=False))


def _configure(
    block: Base,
    eps: float,
    normalization: str,
    tp_group: "Group | None",
    tp_size: int,
    sizes: dict[str, int],
    **rest: Any,
) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the norm's parameters. The first of `sizes` is its width."""
    for name, size in (sizes | {"tp_size": tp_size}).items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} is {size!r}; it must be a positive int")
    rest["tp_size"] = tp_size if tp_group is None else torch.distributed.get_world_size(tp_group)
    rest["sequence_parallel"] = bool(rest["sequence_parallel"]) and rest["tp_size"] > 1
    rest |= {"normalization": one_of("normalization", normalization, ("LayerNorm", "RMSNorm")), "tp_group": tp_group}
    for name, value in (rest | {"eps": checked_options(eps=eps).eps}).items():
        setattr(block, name, value)
    width = (next(iter(sizes.values())),)
    return dict(zip(_NORM, (width, width if normalization == "LayerNorm" else ()), strict=True))


def _share(name: str, size: int, ranks: int) -> int:
    if size % ranks:
        raise ValueError(f"{name} is {size}; it must be a multiple of tp_size, {ranks}")
    return size // ranks


# fmt: off
@documented(BLOCKS)
class LayerNormMLP(Base):
    """Transformer Engine's module of this name, with its state dict.

        output = fc2(activation(fc1(norm(inp))))

    Its GEMMs run in FP8 inside `te.autocast()`. It saves only its input and fc1's output for backward.

    Example:
        >>> import torch
        >>> from cupy_rmsnorm.torch import te
        >>> mlp = te.LayerNormMLP(32, 64, normalization="RMSNorm", activation="swiglu", device="cuda")
        >>> mlp(torch.randn(4, 32, device="cuda")).shape
        torch.Size([4, 32])
    """

    __module__ = "cupy_rmsnorm.torch"
    fc1_weight: Any
    fc2_weight: Any
    fc2_bias: Any

    def __init__(
        self, hidden_size: int, ffn_hidden_size: int, eps: float = 1e-5, sequence_parallel: bool = False,
        return_bias: bool = False, get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: "Group | None" = None, tp_size: int = 1, init_method: Init | None = None, bias: bool = True,
        normalization: str = "LayerNorm", activation: str = "gelu",
        activation_params: ActivationParams = None, output_layer_init_method: Init | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None, return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False, seq_length: int | None = None,
        micro_batch_size: int | None = None, set_parallel_mode: bool = False, zero_centered_gamma: bool = False,
        device: Device = "cuda", ub_overlap_ag: bool = False, name: str | None = None, ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False, ub_bulk_dgrad: bool = False, ub_bulk_wgrad: bool = False,
        delay_wgrad_compute: bool = False, symmetric_ar_type: str | None = None, checkpoint: bool = False, *,
        rng_tracker_name: str | None = None, normalization_eps: float | None = None, ub_name: str | None = None,
        fp8_output: bool = False, fp8_grad: bool = False, fsdp_group: "Group | None" = None,
    ) -> None:
        super().__init__()
        checked_all_reduce(symmetric_ar_type)
        activation_params = _by_name(activation_params)
        shapes = _configure(
            self, eps if normalization_eps is None else normalization_eps, normalization, tp_group, tp_size,
            {"hidden_size": hidden_size, "ffn_hidden_size": ffn_hidden_size}, sequence_parallel=sequence_parallel,
            return_bias=return_bias, get_rng_state_tracker=get_rng_state_tracker, init_method=init_method,
            use_bias=bias, activation=activation, activation_params=activation_params,
            output_layer_init_method=output_layer_init_method, fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            return_layernorm_output=return_layernorm_output,
            return_layernorm_output_gathered=return_layernorm_output_gathered, set_parallel_mode=set_parallel_mode,
            zero_centered_gamma=zero_centered_gamma, ub_overlap_ag=ub_overlap_ag, name=name,
            ub_overlap_rs=ub_overlap_rs, ub_overlap_rs_dgrad=ub_overlap_rs_dgrad,
            delay_wgrad_compute=delay_wgrad_compute, checkpoint=checkpoint, rng_tracker_name=rng_tracker_name,
            fsdp_group=fsdp_group, symmetric_ar_type=symmetric_ar_type, fp8_output=fp8_output,
        )
        self.hidden_size, self._roles = hidden_size, _MLP_ROLES
        self.size_per_partition = inner = _share("ffn_hidden_size", ffn_hidden_size, self.tp_size)
        wide = 2 * inner if Activation.named(activation, activation_params).gated else inner
        shapes |= {"fc1_weight": (wide, hidden_size), "fc1_bias": (wide,) if bias else ()}
        shapes |= {"fc2_weight": (hidden_size, inner), "fc2_bias": (hidden_size,) if bias else ()}
        self._create(shapes, device, params_dtype)

    @documented(BLOCKS)
    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, *, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        """Runs the block.

        Returns:
            The output, with inp's shape. With `return_bias` or `return_layernorm_output` it is a tuple of
            the output, then fc2's bias, then the norm's output.
        """
        return self._forward(inp, is_first_microbatch, fp8_output)

    def _fp8_sizes(self) -> dict[str, int]:
        return {"hidden_size": self.hidden_size, "ffn_hidden_size / tp_size": self.size_per_partition}

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.size_per_partition * self.tp_size}, {self.normalization}, {self.activation}"


@documented(BLOCKS)
class LayerNormLinear(Base):
    """Transformer Engine's module of this name, with its state dict.

        output = linear(norm(inp))

    Its GEMMs run in FP8 inside `te.autocast()`. It saves only its input for backward.
    """

    __module__ = "cupy_rmsnorm.torch.te"

    def __init__(
        self, in_features: int, out_features: int, eps: float = 1e-5, sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False, tp_group: "Group | None" = None, tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None, init_method: Init | None = None, bias: bool = True,
        normalization: str = "LayerNorm", return_bias: bool = False, params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None, return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: Sequence[str] | Mapping[str, int] | None = None, zero_centered_gamma: bool = False,
        device: Device = "cuda", ub_overlap_ag: bool = False, ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False, ub_bulk_wgrad: bool = False, ub_bulk_dgrad: bool = False,
        ub_name: str | None = None, delay_wgrad_compute: bool = False, symmetric_ar_type: str | None = None,
        name: str | None = None, *, fsdp_group: "Group | None" = None,
    ) -> None:
        super().__init__()
        checked_all_reduce(symmetric_ar_type)  # it changes nothing: this block's forward has no all-reduce
        self.parallel_mode = one_of("parallel_mode", parallel_mode, (None, "column"))
        shapes = _configure(
            self, eps, normalization, tp_group, tp_size, {"in_features": in_features, "out_features": out_features},
            sequence_parallel=sequence_parallel, fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            get_rng_state_tracker=get_rng_state_tracker, init_method=init_method, use_bias=bias,
            return_bias=return_bias, set_parallel_mode=parallel_mode == "column",
            return_layernorm_output=return_layernorm_output,
            return_layernorm_output_gathered=return_layernorm_output_gathered, zero_centered_gamma=zero_centered_gamma,
            ub_overlap_ag=ub_overlap_ag, ub_overlap_rs_dgrad=ub_overlap_rs_dgrad,
            delay_wgrad_compute=delay_wgrad_compute, name=name, fsdp_group=fsdp_group,
        )
        ranks, pieces = self.tp_size if parallel_mode else 1, _pieces(parameters_split, out_features)
        self.in_features, self.out_features = in_features, _share("out_features", out_features, ranks)
        self.parameter_split_sizes = [_share("a size in parameters_split", size, ranks) for size in pieces.values()]
        self.weight_names, self.bias_names = ([prefix + kind for prefix in pieces] for kind in ("weight", "bias"))
        if len(pieces) > 1 and (fuse_wgrad_accumulation or state.storage.is_fp8):
            other = "fuse_wgrad_accumulation" if fuse_wgrad_accumulation else "weights in FP8"
            raise ValueError(f"parameters_split is {parameters_split!r}; with {other} the weight must be whole")
        roles = dict.fromkeys(self.weight_names, "fc1_weight") | dict.fromkeys(self.bias_names, "fc1_bias")
        self._roles = dict(zip(_NORM, _NORM, strict=True)) | roles
        for label, size in zip(self.weight_names, self.parameter_split_sizes, strict=True):
            shapes[label] = size, in_features
        for label, size in zip(self.bias_names, self.parameter_split_sizes, strict=True):
            shapes[label] = (size,) if bias else ()
        self._create(shapes, device, params_dtype)

    @documented(BLOCKS, fp8_output="must be False.", fp8_grad="must be False.")
    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        """Runs the block.

        Returns:
            The output, of the shape (..., out_features). With `return_bias` or `return_layernorm_output` it
            is a tuple of the output, then the bias, then the norm's output.
        """
        refuse(fp8_output=fp8_output, fp8_grad=fp8_grad)
        return self._forward(inp, is_first_microbatch)

    def _fp8_sizes(self) -> dict[str, int]:
        return {"in_features": self.in_features, "out_features / tp_size": self.out_features}

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.normalization}"
# fmt: on


def _pieces(split: Sequence[str] | Mapping[str, int] | None, total: int) -> dict[str, int]:
    """Each one's size, by the start of its parameters' names."""
    if split is None:
        return {"": total}
    if isinstance(split, str) or not split or not all(isinstance(name, str) for name in split):
        raise TypeError(f"parameters_split is {split!r}; it must be names, or a dict of sizes by name")
    sizes = split if isinstance(split, Mapping) else dict.fromkeys(split, total // len(split))
    pieces = {f"{name.rstrip('_')}_": size for name, size in sizes.items()}
    if sum(pieces.values()) != total or min(pieces.values()) < 1:
        raise ValueError(
            f"parameters_split gives sizes {[*pieces.values()]}; they must add up to out_features, {total}"
        )
    return pieces
