"""Where Transformer Engine puts parameters when it is not told."""

import torch
from torch.types import Device


def gpu_by_default(device: Device) -> Device:
    if device is not None:
        return device
    default = torch.get_default_device()
    return "cuda" if default.type == "cpu" else default


def materialise(module: torch.nn.Module) -> None:
    """Gives a module on the meta device memory on the GPU."""
    if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
        default = torch.get_default_device()
        module.to_empty(device=default if default.type == "cuda" else "cuda", recurse=False)
