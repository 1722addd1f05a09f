"""A block's parameters: how they are made, marked for Megatron, kept in FP8, saved and loaded."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from ._context import Fp8History, state
from ._delayed import Amaxes
from ._delivery import Deferred
from ._gemm import Group
from ._quantize import E4M3, Fp8, restored, stored

Init = Callable[[Tensor], object]
_DEFAULT_INIT: Init = functools.partial(torch.nn.init.normal_, mean=0.0, std=0.023)
_TRANSIENTS = ("_fp8_weights", "_fp8_history", "_deferred", "_wgrad_hooks")
_PARTITION_AXES = {"fc1_weight": 0, "fc1_bias": 0, "fc2_weight": 1}
_AMAX_KEYS = ("fp8_amax_history", "fp8_scale")


class WithParameters(torch.nn.Module):
    """A parameter's *role* is its name in LayerNormMLP. Several that have one role are pieces of one."""

    _WEIGHTS = ("fc1_weight", "fc2_weight")
    _roles: Mapping[str, str]  # by name
    _stores_fp8 = False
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
        self._stores_fp8 = state.stores_fp8
        self._forget_transients()
        for name, shape in shapes.items():
            is_stored = self._stores_fp8 and self._roles[name] in self._WEIGHTS
            empty = torch.empty(shape, device=device, dtype=E4M3 if is_stored else dtype)
            self.register_parameter(name, torch.nn.Parameter(empty) if shape else None)
            if is_stored:  # as an integer, which `module.to(dtype)` leaves alone
                self.register_buffer(
                    f"_{name}_scale", torch.empty((), device=device, dtype=torch.int32), persistent=False
                )
        self.reset_parameters()

    def _stored_scales(self) -> dict[str, Tensor]:
        """By role."""
        weights = [name for name, role in self._roles.items() if role in self._WEIGHTS and self._stores_fp8]
        return {self._roles[name]: getattr(self, f"_{name}_scale").view(torch.float32) for name in weights}

    def _forget_transients(self) -> None:
        self._fp8_weights: dict[Hashable, Fp8] = {}
        self._fp8_history = Fp8History()
        self._deferred: list[Deferred] = []
        self._wgrad_hooks: list[Callable[[], object]] = []

    def __getstate__(self) -> dict[str, object]:
        return {k: v for k, v in super().__getstate__().items() if k not in _TRANSIENTS}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._forget_transients()
        self._mark_parameters()

    def _own(self) -> list[tuple[str, str, Tensor]]:
        """As `_present`, without any that a parametrization computes."""
        return [(self._roles[name], name, each) for name, each in self.named_parameters() if name in self._roles]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the weights again, and sets the other parameters to their first values."""
        inits = {"fc1_weight": self.init_method, "fc2_weight": self.output_layer_init_method}
        tracker, stream = self.get_rng_state_tracker, [self.rng_tracker_name] if self.rng_tracker_name else []
        scales = self._stored_scales()
        for role, _, parameter in self._own():
            if role not in inits:
                torch.nn.init.constant_(parameter, float(role == "layer_norm_weight" and not self.zero_centered_gamma))
            elif not parameter.is_meta:
                drawn = torch.empty_like(parameter, dtype=self.layer_norm_weight.dtype) if scales else parameter
                with tracker().fork(*stream) if tracker else contextlib.nullcontext():
                    (inits[role] or _DEFAULT_INIT)(drawn)
                if scales:
                    data, scale = stored(drawn)
                    parameter.copy_(data)
                    scales[role].copy_(scale)
        self._mark_parameters()

    def _mark_parameters(self) -> None:
        """Megatron reads these attributes."""
        for role, _, parameter in self._own():
            marks = vars(parameter)
            if role in _PARTITION_AXES:
                marks.update(tensor_model_parallel=True, partition_dim=_PARTITION_AXES[role], partition_stride=1)
            elif role != "fc2_bias" or self.set_parallel_mode:
                marks["sequence_parallel"] = self.sequence_parallel
            if self.delay_wgrad_compute and role.startswith("fc"):
                marks["skip_backward_post_hook"] = True

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        scales = self._stored_scales()
        for role, name, weight in (each for each in self._own() if each[0] in scales):
            destination[prefix + name] = restored(weight.detach(), scales[role], self.layer_norm_weight.dtype)
        if self._amaxes:
            values = self._amaxes.history, self._amaxes.factors
            destination.update({prefix + key: value for key, value in zip(_AMAX_KEYS, values, strict=True)})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        # Torch hands over a copy of the dict. Transformer Engine's extra state is a pickle, which is never read.
        state_dict.pop(f"{prefix}_extra_state", None)
        for name in ("weight", "bias"):
            if f"{prefix}ln_{name}" in state_dict:
                state_dict.setdefault(f"{prefix}layer_norm_{name}", state_dict.pop(f"{prefix}ln_{name}"))
        if all(prefix + key in state_dict for key in _AMAX_KEYS):
            self._amaxes = Amaxes(*(state_dict.pop(prefix + key) for key in _AMAX_KEYS))
            self._fp8_history = Fp8History()
        for role, name, weight in self._own() if self._stores_fp8 else ():
            if role in self._WEIGHTS and getattr(state_dict.get(prefix + name), "shape", None) == weight.shape:
                state_dict[prefix + name], scale = stored(state_dict[prefix + name])
                device = scale.device if rest[0].get("assign_to_params_buffers") else weight.device
                setattr(self, f"_{name}_scale", scale.view(torch.int32).to(device))
        self._fp8_weights = {}
        super()._load_from_state_dict(state_dict, prefix, *rest)
