"""LayerNormMLP: Transformer Engine's arguments, parameters and state dict."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._spec.options import checked_options, one_of
from ..._spec.overlap import check_storage
from .._dispatch.activation import Activation
from .._dispatch.internals import is_plain
from ._context import Fp8History
from ._delivery import Deferred, Delivery
from ._function import Block, BlockFunction
from ._parallel import Parallel
from ._precision import Precision, fp8_precision
from ._quantize import Fp8

Init = Callable[[Tensor], Any]
_DEFAULT_INIT: Init = functools.partial(torch.nn.init.normal_, mean=0.0, std=0.023)
_PARAMETERS = ("layer_norm_weight", "layer_norm_bias", "fc1_weight", "fc1_bias", "fc2_weight", "fc2_bias")
_TRANSIENTS = ("_fp8_weights", "_fp8_history", "_deferred", "_wgrad_hooks")
_PARTITION_AXES = {"fc1_weight": 0, "fc1_bias": 0, "fc2_weight": 1}


def _refuse(**unimplemented: Any) -> None:
    for name, value in unimplemented.items():
        if value not in (None, False):
            raise NotImplementedError(f"{name} is {value!r}; only its default is implemented")


class LayerNormMLP(torch.nn.Module):
    """Norm, fc1, activation and fc2, with Transformer Engine's arguments. docs/mlp.md describes each."""

    __module__ = "cupy_rmsnorm.torch"
    layer_norm_weight: Any
    fc1_weight: Any
    fc2_weight: Any
    fc2_bias: Any

    def __init__(
        self, hidden_size: int, ffn_hidden_size: int, eps: float = 1e-5, *, sequence_parallel: bool = False,
        return_bias: bool = False, get_rng_state_tracker: Callable[[], Any] | None = None, tp_group: Any = None,
        tp_size: int = 1, init_method: Init | None = None, bias: bool = True, normalization: str = "LayerNorm",
        activation: str = "gelu", activation_params: dict[str, float] | None = None,
        output_layer_init_method: Init | None = None, fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None, return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False, seq_length: int | None = None,
        micro_batch_size: int | None = None, set_parallel_mode: bool = False, zero_centered_gamma: bool = False,
        device: Any = "cuda", name: str | None = None, delay_wgrad_compute: bool = False,
        rng_tracker_name: str | None = None, normalization_eps: float | None = None, ub_name: str | None = None,
        ub_overlap_ag: bool = False, ub_overlap_rs: bool = False, ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False, ub_bulk_wgrad: bool = False, symmetric_ar_type: str | None = None,
        checkpoint: bool = False, fp8_output: bool = False, fp8_grad: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        _refuse(
            ub_overlap_ag=ub_overlap_ag, ub_overlap_rs=ub_overlap_rs, ub_overlap_rs_dgrad=ub_overlap_rs_dgrad,
            ub_bulk_dgrad=ub_bulk_dgrad, ub_bulk_wgrad=ub_bulk_wgrad, symmetric_ar_type=symmetric_ar_type,
            checkpoint=checkpoint, fp8_output=fp8_output, fp8_grad=fp8_grad,
        )  # fmt: skip
        self.tp_group = tp_group
        self.tp_size = tp_size if tp_group is None else torch.distributed.get_world_size(tp_group)
        for label, size in (("hidden_size", hidden_size), ("ffn_hidden_size", ffn_hidden_size), ("tp_size", tp_size)):
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{label} is {size!r}; it must be a positive int")
        if ffn_hidden_size % self.tp_size:
            raise ValueError(f"ffn_hidden_size is {ffn_hidden_size}; it must be a multiple of tp_size, {self.tp_size}")
        self.hidden_size, self.size_per_partition, self.name = hidden_size, ffn_hidden_size // self.tp_size, name
        self.eps = checked_options(eps=eps if normalization_eps is None else normalization_eps).eps
        self.normalization = one_of("normalization", normalization, ("LayerNorm", "RMSNorm"))
        self.activation, self.activation_params, self.zero_centered_gamma = (
            activation,
            activation_params,
            zero_centered_gamma,
        )
        self.use_bias, self.return_bias, self.return_layernorm_output = bias, return_bias, return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self.set_parallel_mode, self.sequence_parallel = set_parallel_mode, sequence_parallel and self.tp_size > 1
        self.fuse_wgrad_accumulation, self.delay_wgrad_compute = fuse_wgrad_accumulation, delay_wgrad_compute
        self.init_method, self.output_layer_init_method = init_method, output_layer_init_method
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self._forget_transients()

        inner = self.size_per_partition
        wide = inner * (1 + Activation.named(activation, activation_params).gated)
        norm_bias, biases = (hidden_size,) * (normalization == "LayerNorm"), [(wide,) * bias, (hidden_size,) * bias]
        shapes = [(hidden_size,), norm_bias, (wide, hidden_size), biases[0], (hidden_size, inner), biases[1]]
        for label, shape in zip(_PARAMETERS, shapes, strict=True):
            empty = torch.empty(shape, device=device, dtype=params_dtype)
            self.register_parameter(label, torch.nn.Parameter(empty) if shape else None)
        self.reset_parameters()

    def _forget_transients(self) -> None:
        self._fp8_weights: dict[str, Fp8] = {}
        self._fp8_history = Fp8History()
        self._deferred: list[Deferred] = []
        self._wgrad_hooks: list[Callable[[], Any]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k not in _TRANSIENTS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget_transients()
        self._mark_parameters()

    @property
    def ln_weight(self) -> Tensor:
        """Another name for layer_norm_weight."""
        return self.layer_norm_weight  # type: ignore[no-any-return]

    def reset_parameters(self) -> None:
        inits = {"fc1_weight": self.init_method, "fc2_weight": self.output_layer_init_method}
        tracker, stream = self.get_rng_state_tracker, [self.rng_tracker_name] if self.rng_tracker_name else []
        for name, parameter in self.named_parameters():
            if name not in inits:
                torch.nn.init.constant_(parameter, float(name == "layer_norm_weight" and not self.zero_centered_gamma))
            elif not parameter.is_meta:
                with tracker().fork(*stream) if tracker else contextlib.nullcontext(), torch.no_grad():
                    (inits[name] or _DEFAULT_INIT)(parameter)
        self._mark_parameters()

    def _mark_parameters(self) -> None:
        """Megatron reads these attributes."""
        for name, parameter in self.named_parameters():
            marks = vars(parameter)
            if name in _PARTITION_AXES:
                marks.update(tensor_model_parallel=True, partition_dim=_PARTITION_AXES[name], partition_stride=1)
            elif name != "fc2_bias" or self.set_parallel_mode:
                marks["sequence_parallel"] = self.sequence_parallel
            if self.delay_wgrad_compute and name.startswith("fc"):
                marks["skip_backward_post_hook"] = True

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        # Torch hands over a copy of the dict. The extra state is a pickle of scaling history, which is never read.
        state_dict.pop(f"{prefix}_extra_state", None)
        for name in ("weight", "bias"):
            if f"{prefix}ln_{name}" in state_dict:
                state_dict.setdefault(f"{prefix}layer_norm_{name}", state_dict.pop(f"{prefix}ln_{name}"))
        self._fp8_weights = {}
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        if tp_group is not None and (size := torch.distributed.get_world_size(tp_group)) != self.tp_size:
            raise ValueError(f"tp_group has {size} ranks; the weights were split for a tp_size of {self.tp_size}")
        self.tp_group = tp_group

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], Any]) -> None:
        """`hook` runs after each backward_dw(). Megatron puts here what skip_backward_post_hook made it skip."""
        self._wgrad_hooks.append(hook)

    def need_backward_dw(self) -> bool:
        return self.delay_wgrad_compute

    def backward_dw(self) -> None:
        """With `delay_wgrad_compute`, compute the weight gradients of the oldest backward pass that has none yet."""
        if not self.delay_wgrad_compute:
            return
        if not self._deferred:
            raise RuntimeError("backward_dw() was called, but no backward pass is waiting for its weight gradients")
        with torch.no_grad(), torch.autocast(self.fc1_weight.device.type, enabled=False):
            for step in (*self._deferred.pop(0), *self._wgrad_hooks):
                step()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, *, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        """The output; then fc2's bias with `return_bias`; then the norm's output with `return_layernorm_output`."""
        _refuse(fp8_output=fp8_output, fp8_grad=fp8_grad)
        parameters = [getattr(self, name) for name in _PARAMETERS]
        block = self._block(inp, self._checked_dtype(inp, parameters), parameters, is_first_microbatch)
        with torch.autocast(inp.device.type, enabled=False):
            output, normalised, bias = BlockFunction.apply(block, inp, *parameters)
        if bias is None:
            bias = output.new_empty(0)
        elif not self.return_bias:
            output = output + bias
        results = (output, *[bias] * self.return_bias, *[normalised] * self.return_layernorm_output)
        return results if len(results) > 1 else output

    def _checked_dtype(self, inp: Tensor, parameters: list[Any]) -> torch.dtype:
        """The activations' dtype."""
        for name, tensor in zip(("inp", *_PARAMETERS), (inp, *parameters), strict=True):
            if (tensor is not None or name == "inp") and (not is_plain(tensor) or tensor.is_meta):
                raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a plain tensor with memory")
            if tensor is not None and tensor.device != inp.device:
                raise ValueError(f"{name} is on {tensor.device}, but inp is on {inp.device}")
            if tensor is not None:
                check_storage(name, tensor)
        if inp.shape[-1:] != (self.hidden_size,) or (self.sequence_parallel and inp.ndim < 2):
            raise ValueError(f"inp has shape {tuple(inp.shape)}; it must be (..., {self.hidden_size})")
        if torch.is_autocast_enabled(inp.device.type):
            return torch.get_autocast_dtype(inp.device.type)
        if inp.dtype != (dtype := parameters[_PARAMETERS.index("fc1_weight")].dtype):
            raise TypeError(f"inp has dtype {inp.dtype}; outside autocast it must be fc1_weight's, {dtype}")
        return inp.dtype

    def _block(self, inp: Tensor, dtype: torch.dtype, parameters: list[Any], is_first_microbatch: bool | None) -> Block:
        parallel = Parallel()
        if self.set_parallel_mode and self.tp_size > 1:
            if self.tp_group is None:
                raise RuntimeError(
                    f"tp_size is {self.tp_size}, but there is no tp_group; call set_tensor_parallel_group"
                )
            parallel = Parallel(self.tp_group, self.tp_size, self.sequence_parallel)
        weights = dict(zip(_PARAMETERS[2:], parameters[2:], strict=True))
        sizes = {"hidden_size": self.hidden_size, "ffn_hidden_size / tp_size": self.size_per_partition}
        if torch.is_grad_enabled() and (weights["fc1_weight"].requires_grad or weights["fc2_weight"].requires_grad):
            sizes["inp's number of tokens"] = inp.shape[:-1].numel() * (
                parallel.size if parallel.splits_sequence else 1
            )
        if is_first_microbatch is not False:
            self._fp8_weights = {}
        kept = None if is_first_microbatch is None else self._fp8_weights
        precision = fp8_precision(inp, dtype, sizes, kept) if self._fp8_history.uses_fp8() else Precision(dtype)
        queue = self._deferred if self.delay_wgrad_compute else None
        return Block(
            checked_options(
                eps=self.eps,
                weight_offset=float(self.zero_centered_gamma),
                out_dtype=dtype,
                centered=self.normalization == "LayerNorm",
            ),
            Activation.named(self.activation, self.activation_params),
            precision,
            parallel,
            Delivery(weights, self.fuse_wgrad_accumulation, bool(is_first_microbatch), queue),
            self.return_layernorm_output,
            self.return_layernorm_output_gathered and parallel.splits_sequence,
            adds_bias=not self.return_bias and parallel.size == 1,  # across ranks it is added once, after the sum
        )

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.size_per_partition * self.tp_size}, {self.normalization}, {self.activation}"
