"""What LayerNormLinear and LayerNormMLP share: a call's checks, and its way to the function or to the operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from ..._spec.options import checked_options
from ..._spec.overlap import check_storage
from .._dispatch.activation import Activation
from .._dispatch.exporting import is_exporting
from .._dispatch.internals import is_plain, is_transformed
from .._dispatch.norm import specialised
from . import _operator
from ._context import Context, state
from ._delayed import Amaxes, StepScales
from ._delivery import Delivery
from ._few_rows import few_rows_forward, has_few_rows
from ._function import BlockCall, BlockFunction, joined, without_autocast
from ._gemm import NO_OVERLAP, Group
from ._kept import is_captured
from ._parallel import Parallel, checked_all_reduce
from ._parameters import WithParameters
from ._precision import Microscaled, precision_for
from ._quantized_weight import QuantizedWeight
from ._recipes import DelayedScaling, read_scaling

_OVERLAPS = ("ub_overlap_ag", "ub_overlap_rs", "ub_overlap_rs_dgrad")


def _needs_no_gradient(*tensors: Tensor) -> bool:
    return not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))


class Base(WithParameters):
    """Each block takes only some of these options. For the others it has the values that stand here."""

    activation: str | None = None
    activation_params: dict[str, float] | None = None
    symmetric_ar_type: str | None = None
    checkpoint = fp8_output = ub_overlap_ag = ub_overlap_rs = ub_overlap_rs_dgrad = False
    fsdp_group: "Group | None" = None
    eps: float
    normalization: str
    return_bias: bool
    return_layernorm_output: bool
    return_layernorm_output_gathered: bool
    fuse_wgrad_accumulation: bool

    def _fp8_sizes(self) -> dict[str, int]:
        raise NotImplementedError

    def set_tensor_parallel_group(self, tp_group: "Group | None") -> None:
        """Gives the group after the block was built with only a `tp_size`."""
        if tp_group is not None and (size := dist.get_world_size(tp_group)) != self.tp_size:
            raise ValueError(f"tp_group has {size} ranks; the weights were split for a tp_size of {self.tp_size}")
        self.tp_group = tp_group

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], object]) -> None:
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
        with torch.no_grad(), without_autocast(self.layer_norm_weight):
            for step in (*self._deferred.pop(0), *self._wgrad_hooks):
                step()

    def _forward(self, inp: Tensor, is_first_microbatch: bool | None, fp8_output: bool = False) -> Any:
        if is_compiling() and self._fits_the_operator():
            output, normalised, bias = self._by_operator(inp)
        else:
            output, normalised, bias = self._by_function(inp, is_first_microbatch, fp8_output or self.fp8_output)
        if bias is None:
            bias = output.new_empty(0)
        elif not self.return_bias:
            output = output + bias
        results: list[Tensor | None] = [output]
        if self.return_bias:
            results.append(bias)
        if self.return_layernorm_output:
            results.append(normalised)
        return tuple(results) if len(results) > 1 else output

    def _fits_the_operator(self) -> bool:
        """The operator keeps no state and has no collectives. Otherwise Dynamo breaks its graph here."""
        # Once it has taken a step with delayed scaling, any call may be a checkpoint's recomputation of one.
        is_delayed = "delayed" in (state.context.scaling or "") or (self._amaxes is not None and not is_exporting())
        has_state = self.fuse_wgrad_accumulation or self.delay_wgrad_compute or is_delayed
        return not (has_state or self._storage.is_fp8 or self._is_parallel or self.fsdp_group is not None)

    def _by_operator(self, inp: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        parameters = self._present()
        dtype = self._checked_dtype(inp, parameters)
        tensors = joined(["inp", *[role for role, _, _ in parameters]], [inp, *[each for _, _, each in parameters]])
        bias = tensors.pop("fc2_bias" if self.activation else "fc1_bias", None) if self.return_bias else None
        reals = [f"'{name}': {specialised(value)}" for name, value in (self.activation_params or {}).items()]
        is_inference = _needs_no_gradient(*tensors.values())
        settings = _operator.settings_text(
            " ".join(tensors), specialised(self.eps), float(self.zero_centered_gamma),
            self.normalization == "LayerNorm", dtype, self.activation, "{" + ", ".join(reals) + "}",
            state.context.scaling, self.return_layernorm_output, not self.return_bias,
            self.activation is not None and not (self.checkpoint or is_inference), is_inference,
        )  # fmt: skip
        found = _operator.block([*tensors.values()], settings)
        return found[0], found[1] if self.return_layernorm_output else None, None if bias is None else bias.to(dtype)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _by_function(self, inp: Tensor, is_first_microbatch: bool | None, fp8_output: bool) -> Any:
        parameters = self._present()
        for role, name, tensor in [("inp", "inp", inp), *parameters]:
            if isinstance(tensor, QuantizedWeight) and role in self._WEIGHTS:
                tensor.refresh()
                tensor = tensor.parts()[0]
            if not is_plain(tensor) or tensor.is_meta:
                raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a plain tensor with memory")
            check_storage(name, tensor)
        block = self._block(inp, self._checked_dtype(inp, parameters), parameters, is_first_microbatch)
        if fp8_output and isinstance(block.precision, Microscaled):
            block = block._replace(parallel=block.parallel._replace(quantizes_output=block.parallel.splits_sequence))
        roles, _, tensors = zip(*parameters, strict=True)
        with without_autocast(inp):
            is_inference = _needs_no_gradient(inp, *tensors) and not is_transformed(inp)
            if is_inference and has_few_rows(block, ("inp", *roles), (inp, *tensors)):
                return self._with_few_rows(block, ("inp", *roles), (inp, *tensors))
            return BlockFunction.apply(block, ("inp", *roles), inp, *tensors)

    @staticmethod
    def _with_few_rows(block: BlockCall, names: Sequence[str], given: Sequence[Tensor]) -> Any:
        output, normalised = few_rows_forward(block, names, given)
        biases = [each for name, each in zip(names, given, strict=True) if name == block.last_bias]
        return output, normalised, torch.cat(biases) if biases and not block.adds_bias else None

    def _checked_dtype(self, inp: Tensor, parameters: list[tuple[str, str, Tensor]]) -> torch.dtype:
        """The activations' dtype."""
        for _, name, tensor in parameters:
            if tensor.device != inp.device:
                raise ValueError(f"{name} is on {tensor.device}, but inp is on {inp.device}")
        width = self.layer_norm_weight.shape[0]
        if inp.ndim < (2 if self.sequence_parallel else 1) or inp.shape[-1] != width:
            raise ValueError(f"inp has shape {tuple(inp.shape)}; it must be (..., {width})")
        if torch.is_autocast_enabled(inp.device.type):
            return torch.get_autocast_dtype(inp.device.type)
        _, name, like = next(each for each in parameters if each[0] == "fc1_weight")
        if inp.dtype != like.dtype:
            raise TypeError(f"inp has dtype {inp.dtype}; outside autocast it must be {name}'s, {like.dtype}")
        return inp.dtype

    def _parallel(self, inp: Tensor, dtype: torch.dtype) -> Parallel:
        if not self._is_parallel:
            return Parallel()
        if self.tp_group is None:
            raise RuntimeError(f"tp_size is {self.tp_size}, but there is no tp_group; call set_tensor_parallel_group")
        gather, scatter, gradient = (bool(getattr(self, name)) and self.sequence_parallel for name in _OVERLAPS)
        parallel = Parallel(self.tp_group, self.tp_size, self.sequence_parallel, gather, scatter, gradient)
        if self.symmetric_ar_type is not None and self.activation and not self.sequence_parallel:
            parallel = parallel._replace(all_reduce=checked_all_reduce(self.symmetric_ar_type))
            parallel.check_symmetric(inp, dtype)
        return parallel

    def _block(
        self,
        inp: Tensor,
        dtype: torch.dtype,
        parameters: list[tuple[str, str, Tensor]],
        is_first_microbatch: bool | None,
    ) -> BlockCall:
        parallel, sizes = self._parallel(inp, dtype), self._fp8_sizes()
        if torch.is_grad_enabled() and any(each.requires_grad for role, _, each in parameters if role in self._WEIGHTS):
            ranks = parallel.size if parallel.splits_sequence else 1
            sizes["inp's number of tokens"] = inp.shape[:-1].numel() * ranks
        queue = self._deferred if self.delay_wgrad_compute else None
        delivery = Delivery(parameters, self.fuse_wgrad_accumulation, bool(is_first_microbatch), queue)

        def precision_in(context: Context) -> Any:
            scaling = read_scaling(context.scaling)
            for name in (name for name, is_on in zip(_OVERLAPS, parallel.overlaps, strict=True) if is_on):
                if scaling and scaling.kind in ("block", "mx"):
                    raise NotImplementedError(f"{name} is True; {NO_OVERLAP}")
                parallel.check_overlap(name, inp)
            return precision_for(inp, dtype, scaling, sizes)

        def advance(context: Context) -> StepScales | None:
            precision_in(context)  # a call that is refused must not take a step
            return self._next_scales(context, parallel, inp.device)

        step, is_recomputation = self._fp8_steps.take(advance)
        precision = precision_in(step.context)
        if step.scales is not None:
            precision.begin(self._amaxes, step.scales, is_recomputation)
            if is_captured(step.scales.values):
                self._captured_scales.append(step.scales.values)
        if is_first_microbatch is not False:
            self._fp8_weights.expire()
        precision.kept = None if is_first_microbatch is None else self._fp8_weights
        norm = {"eps": self.eps, "weight_offset": float(self.zero_centered_gamma), "out_dtype": dtype}
        return BlockCall(
            checked_options(**norm, centered=self.normalization == "LayerNorm"),
            Activation.named(self.activation, self.activation_params) if self.activation else None,
            precision,
            self.return_layernorm_output,
            # Across ranks fc2's is added once, after the sum.
            adds_bias=not self.return_bias and (parallel.size == 1 or not self.activation),
            keeps_hidden=bool(self.activation) and not self.checkpoint,
            delivery=delivery,
            parallel=parallel,
            returns_gathered=self.return_layernorm_output_gathered and parallel.splits_sequence,
            fsdp_group=self.fsdp_group,
        )

    def _next_scales(self, context: Context, parallel: Parallel, device: torch.device) -> StepScales | None:
        if not isinstance(recipe := context.recipe, DelayedScaling):
            return None
        groups: list[Any] = [context.group or dist.group.WORLD] if recipe.reduce_amax and dist.is_initialized() else []
        # Ranks that gather each other's FP8 rows need the same scales.
        if parallel.splits_sequence and parallel.group not in groups:
            groups.append(parallel.group)
        self._amaxes = self._amaxes or Amaxes(recipe.amax_history_len, device)
        self._amaxes.fit(recipe.amax_history_len, device)
        return self._amaxes.advance(recipe, groups)
