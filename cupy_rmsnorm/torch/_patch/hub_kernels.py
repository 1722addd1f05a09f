"""Transformers' kernels from the Hub, which recent versions put into each model that they load.

They replace the forwards of norms, activations and the rotation, again at each `train()` or `eval()`. Nothing could
then be fused or replayed. So where those are all the layers that the Hub can replace, fusing switches its kernels off.
They can only be switched off together, so a model that also has others, such as Mamba's scan, keeps them all.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch.nn import Module

_WERE_ON = "_cupy_rmsnorm_had_hub_kernels"
_FUSED_BY_US = re.compile(r"(?i)norm|silu|gelu|rotary")


def switch_off(modules: Iterable[Any], excluded: Collection[Module]) -> None:
    for model in modules:
        if not (hasattr(type(model), "reset_kernels") and getattr(model, "use_kernels", False)):
            continue
        layers = [(module, kind) for module in model.modules() for kind in _kinds_in(module)]
        if all(_FUSED_BY_US.search(kind) and module not in excluded for module, kind in layers):
            model.reset_kernels()
            vars(model)[_WERE_ON] = True


def switch_on_again(modules: Iterable[Any]) -> None:
    for model in modules:
        if vars(model).pop(_WERE_ON, False):
            model.use_kernels = True


def _kinds_in(module: Module) -> Iterator[str]:
    """The Hub's names for the module itself and for the functions that its forward calls."""
    for each in (module, *vars(module).get("_kernel_funcs", {}).values()):
        if kind := getattr(type(each), "kernel_layer_name", None):
            yield kind
