"""The norm, and the norm with its linear layer, for a Megatron layer spec. See docs/mlp.md."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._help.blocks import MEGATRON
from .._help.docstrings import documented
from .._spec.options import one_of
from . import te
from ._mlp._gemm import Group
from ._mlp._parameters import AMAX_KEYS, Init
from ._mlp._recipes import refuse

__all__ = ["LayerNormLinear", "Norm"]


def _megatron(name: str) -> ModuleType:
    return importlib.import_module(f"megatron.core.{name}")


def _device_of(config: Any) -> str:
    is_meta = getattr(config, "init_model_with_meta_device", False)
    return "cpu" if config.use_cpu_initialization else "meta" if is_meta else "cuda"


@documented(MEGATRON)
class Norm:
    """Builds `te.RMSNorm` or `te.LayerNorm`, as a TransformerConfig says.

    It follows the config's `normalization`, `sequence_parallel`, `layernorm_zero_centered_gamma`,
    `memory_efficient_layer_norm` and `params_dtype`, and where the config has parameters made.
    """

    def __new__(cls, config: Any, hidden_size: int, eps: float = 1e-5) -> Any:
        kind = getattr(te, one_of("config.normalization", config.normalization, ("LayerNorm", "RMSNorm")))
        norm = kind(
            hidden_size, eps, config.sequence_parallel, config.params_dtype, config.layernorm_zero_centered_gamma,
            device=_device_of(config),
        )  # fmt: skip
        norm.memory_efficient, norm._is_megatrons = config.memory_efficient_layer_norm, True
        norm._mark_parameters()
        return norm


@documented(MEGATRON)
class LayerNormLinear(te.LayerNormLinear):
    """`te.LayerNormLinear` as a layer spec's `linear_qkv` or `linear_fc1`, with Megatron's arguments.

        output = linear(norm(x))

    `module(x)` returns (output, bias), where the bias is None unless it is left for the caller to add. The layer is
    split by columns over the tensor-parallel group, and its weight is drawn as Megatron's own layer draws it.
    """

    def __init__(
        self, input_size: int, output_size: int, *, config: Any, init_method: Init, gather_output: bool = False,
        bias: bool = True, skip_bias_add: bool = False, is_expert: bool = False,
        skip_weight_param_allocation: bool = False, tp_comm_buffer_name: str | None = None,
        tp_group: "Group | None" = None, stride: int = 1, name: str | None = None, pg_collection: Any = None,
    ) -> None:  # fmt: skip
        refuse(
            gather_output=gather_output, is_expert=is_expert, skip_weight_param_allocation=skip_weight_param_allocation
        )
        self.config, self.stride = config, stride
        tp_group = _megatron("utils").get_tensor_model_parallel_group_if_none(
            tp_group or getattr(pg_collection, "tp", None)
        )
        ranks = config.tensor_model_parallel_size if tp_group is None else dist.get_world_size(tp_group)
        if output_size % (ranks * stride):
            raise ValueError(
                f"output_size is {output_size}; it must divide by {ranks} ranks times a stride of {stride}"
            )
        overlaps = config.tp_comm_overlap and not getattr(
            config, f"tp_comm_overlap_disable_{tp_comm_buffer_name}", False
        )
        super().__init__(
            input_size, output_size, config.layernorm_epsilon, config.sequence_parallel,
            config.gradient_accumulation_fusion, tp_group, ranks, init_method=init_method, bias=bias,
            normalization=config.normalization, return_bias=skip_bias_add and bias, params_dtype=config.params_dtype,
            parallel_mode="column", zero_centered_gamma=config.layernorm_zero_centered_gamma, device=_device_of(config),
            ub_overlap_ag=overlaps and config.tp_comm_overlap_ag,
            ub_overlap_rs_dgrad=overlaps and config.tp_comm_overlap_rs_dgrad,
            delay_wgrad_compute=getattr(config, "delay_wgrad_compute", False), name=name,
        )  # fmt: skip

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        """The output, and the bias if that is left for the caller to add."""
        # Megatron announces a first microbatch only under its own FP8 context, so quantised weights are never kept.
        found = super().forward(x)
        return found if self.return_bias else (found, None)

    def _draw(self, role: str, weight: Tensor) -> None:
        if not self.config.perform_initialization or self.init_method is None:
            return
        if not self.config.use_cpu_initialization:
            with _megatron("tensor_parallel").get_cuda_rng_tracker().fork():
                self.init_method(weight)
            return
        # Every rank draws all of it, so that a model starts the same on any number of ranks.
        whole = torch.empty(len(weight) * self.tp_size, weight.shape[1], dtype=torch.float32, device="cpu")
        self.init_method(whole)
        rank = 0 if self.tp_group is None else dist.get_rank(self.tp_group)
        weight.copy_(torch.cat(whole.chunk(self.stride * self.tp_size)[rank :: self.tp_size]))

    def _mark_parameters(self) -> None:
        super()._mark_parameters()
        for role, _, parameter in self._own():
            if role.startswith("fc1"):
                vars(parameter).update(partition_stride=self.stride, allreduce=True)
            elif role == "layer_norm_weight" and self.normalization == "RMSNorm":
                vars(parameter)["is_rmsnorm_weight"] = True

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Sequence[tuple[int, int, int]] = (), metadata: Any = None
    ) -> Any:
        """With the keys of Megatron's own layers. Delayed scaling's state travels as the extra state."""
        state: dict[str, Any] = self.state_dict(keep_vars=True)
        state["_extra_state"] = {key: state.pop(key).cpu() for key in AMAX_KEYS if key in state} or None
        utils = _megatron("transformer.utils")
        groups = {
            "tp_group": self.tp_group,
            "dp_cp_group": utils.ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"],
        }
        return utils.make_sharded_tensors_for_checkpoint(
            state, prefix, {"weight": 0, "bias": 0}, sharded_offsets, **groups
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if isinstance(extra := state_dict.get(f"{prefix}_extra_state"), dict):
            state_dict.update({prefix + key: extra[key] for key in AMAX_KEYS if key in extra})
        super()._load_from_state_dict(state_dict, prefix, *rest)
