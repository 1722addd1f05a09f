"""A block's parameters: how they are made, marked for Megatron, kept in FP8, saved and loaded."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from .. import _stored
from ._context import Storage, state
from ._delayed import Amaxes
from ._delivery import Deferred
from ._gemm import Group
from ._kept import KeptWeights
from ._placement import materialise
from ._quantized_weight import FirstValues, QuantizedWeight, is_quantized, with_own_shard
from ._steps import Fp8Steps

Init = Callable[[Tensor], object]
_DEFAULT_INIT: Init = functools.partial(torch.nn.init.normal_, mean=0.0, std=0.023)
_TRANSIENTS = ("_fp8_weights", "_fp8_steps", "_captured_scales", "_deferred", "_wgrad_hooks")
_PARTITION_AXES = {"fc1_weight": 0, "fc1_bias": 0, "fc2_weight": 1}
AMAX_KEYS = ("fp8_amax_history", "fp8_scale")


class WithParameters(torch.nn.Module):
    """A parameter's *role* is its name in LayerNormMLP. Several that have one role are pieces of one."""

    _WEIGHTS = ("fc1_weight", "fc2_weight")
    _roles: Mapping[str, str]  # by name
    _storage: Storage
    _amaxes: Amaxes | None = None
    output_layer_init_method: Init | None = None
    rng_tracker_name: str | None = None
    layer_norm_weight: Any
    init_method: Init | None
    get_rng_state_tracker: Callable[[], Any] | None
    tp_group: "Group | None"
    tp_size: int
    set_parallel_mode: bool
    sequence_parallel: bool
    zero_centered_gamma: bool
    delay_wgrad_compute: bool

    @property
    def ln_weight(self) -> Tensor:
        """Another name for layer_norm_weight."""
        return self.layer_norm_weight  # type: ignore[no-any-return]

    @property
    def _is_parallel(self) -> bool:
        return self.set_parallel_mode and self.tp_size > 1

    def _present(self) -> list[tuple[str, str, Tensor]]:
        """Each one's role, name and value."""
        found = [(role, name, getattr(self, name)) for name, role in self._roles.items()]
        return [each for each in found if each[2] is not None]

    def _create(self, shapes: Mapping[str, tuple[int, ...]], device: Device, dtype: torch.dtype | None) -> None:
        """An empty shape is an absent parameter."""
        self._storage = state.storage
        self._forget_transients()
        for name, shape in shapes.items():
            empty = torch.empty(shape, device=device, dtype=dtype)
            if self._storage.is_fp8 and self._roles[name] in self._WEIGHTS:
                empty = QuantizedWeight.of(empty)
            self.register_parameter(name, torch.nn.Parameter(empty) if shape else None)
        self._initialise()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A weight stays in FP8 when the module is moved or cast. Torch swaps it for another, without its marks."""

        def applied(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            is_lost = is_quantized(tensor) and not is_quantized(changed)
            return with_own_shard(changed, QuantizedWeight.of) if is_lost else changed

        marks = {name: dict(vars(each)) for _, name, each in self._own() if isinstance(each, QuantizedWeight)}
        super()._apply(applied, recurse)  # type: ignore[no-untyped-call]
        for name, earlier in marks.items():
            vars(getattr(self, name)).update(earlier | vars(getattr(self, name)))
        return self

    def _forget_transients(self) -> None:
        self._fp8_weights, self._fp8_steps = KeptWeights(), Fp8Steps()
        self._captured_scales: list[Tensor] = []  # which a CUDA graph reads
        self._deferred: list[Deferred] = []
        self._wgrad_hooks: list[Callable[[], object]] = []

    def __getstate__(self) -> dict[str, object]:
        return {k: v for k, v in super().__getstate__().items() if k not in _TRANSIENTS}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(_stored.te_block(state, Storage, QuantizedWeight.from_parts))
        self._forget_transients()
        self._mark_parameters()

    def _own(self) -> list[tuple[str, str, Tensor]]:
        """As `_present`, without any that a parametrization computes."""
        return [(self._roles[name], name, each) for name, each in self.named_parameters() if name in self._roles]

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Draws the weights again, and sets the other parameters to their first values.

        A block on the meta device first gets memory on the GPU. With `defer_init`, nothing is done.
        """
        if not defer_init:
            materialise(self)
            self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        for role, _, parameter in self._own():
            if role not in self._WEIGHTS:
                torch.nn.init.constant_(parameter, float(role == "layer_norm_weight" and not self.zero_centered_gamma))
            elif parameter.is_meta:
                continue
            elif not is_quantized(parameter):
                self._draw(role, parameter)
            else:
                self._draw(role, drawn := torch.empty_like(parameter))
                if self._storage.preserves:
                    FirstValues(drawn).attach_to(parameter)
                parameter.copy_(drawn)
        self._mark_parameters()

    def _draw(self, role: str, weight: Tensor) -> None:
        init = self.init_method if role == "fc1_weight" else self.output_layer_init_method
        tracker, stream = self.get_rng_state_tracker, [self.rng_tracker_name] if self.rng_tracker_name else []
        with tracker().fork(*stream) if tracker else contextlib.nullcontext():
            (init or _DEFAULT_INIT)(weight)

    def _mark_parameters(self) -> None:
        """Megatron reads these attributes."""
        # LayerNormLinear's bias is marked only where it is split, and the MLP's first always.
        marks_first_bias = self.set_parallel_mode or "fc2_weight" in self._roles
        for role, _, parameter in self._own():
            marks = vars(parameter)
            if role in _PARTITION_AXES:
                if role != "fc1_bias" or marks_first_bias:
                    marks.update(tensor_model_parallel=True, partition_dim=_PARTITION_AXES[role], partition_stride=1)
            elif role != "fc2_bias" or self.set_parallel_mode:
                marks["sequence_parallel"] = self.sequence_parallel
            if self.delay_wgrad_compute and role.startswith("fc"):
                marks["skip_backward_post_hook"] = True

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for _, name, weight in self._own():
            if is_quantized(weight):
                destination[prefix + name] = with_own_shard(weight, QuantizedWeight.plain_alias)
        if self._amaxes:
            values = self._amaxes.history, self._amaxes.factors
            destination.update({prefix + key: value for key, value in zip(AMAX_KEYS, values, strict=True)})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        # Torch hands over a copy of the dict. Transformer Engine's extra state is a pickle, which is never read.
        state_dict.pop(f"{prefix}_extra_state", None)
        for name in ("weight", "bias"):
            if f"{prefix}ln_{name}" in state_dict:
                state_dict.setdefault(f"{prefix}layer_norm_{name}", state_dict.pop(f"{prefix}ln_{name}"))
        if all(prefix + key in state_dict for key in AMAX_KEYS):
            history, factors = (state_dict.pop(prefix + key) for key in AMAX_KEYS)
            self._amaxes = self._amaxes or Amaxes(len(history), history.device)
            self._amaxes.load(history, factors)
            self._fp8_steps.restart()
        if rest[0].get("assign_to_params_buffers"):
            for _, name, weight in self._own():
                if is_quantized(weight) and isinstance(given := state_dict.get(prefix + name), Tensor):
                    state_dict[prefix + name] = with_own_shard(given, QuantizedWeight.of)
        self._fp8_weights.expire()
        super()._load_from_state_dict(state_dict, prefix, *rest)
