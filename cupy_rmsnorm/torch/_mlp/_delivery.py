"""Where a weight's gradient goes, and when: to autograd or into main_grad, now or in backward_dw()."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._precision import Precision

Deferred = list[Callable[[], None]]


class Delivery:
    """For one forward call. `weights` are fc1's and fc2's parameters themselves: Megatron's marks are on them."""

    def __init__(self, weights: dict[str, Any], fuses: bool, overwrites: bool, queue: list[Deferred] | None) -> None:
        self.weights, self.fuses, self.overwrites, self.queue = weights, fuses, overwrites, queue
        for name, weight in weights.items():
            if queue is not None and weight is not None and not weight.is_leaf:
                raise RuntimeError(
                    f"{name} is computed, as by a parametrization, so delay_wgrad_compute cannot deliver its gradient"
                )

    def begin(self) -> None:
        """Starts a backward pass. It checks both weights before either is written."""
        for name in ("fc1_weight", "fc2_weight") if self.fuses else ():
            weight = self.weights[name]
            if weight.requires_grad and getattr(_main_grad(weight), "shape", None) != weight.shape:
                raise RuntimeError(f"fuse_wgrad_accumulation is True, so {name} needs a main_grad of its own shape")
        if self.queue is not None:
            self.queue.append([])

    def deliver_bias(self, name: str, gradient: Tensor) -> Tensor | None:
        """Returns what autograd is to get."""
        if self.queue is None:
            return gradient
        self.queue[-1].append(functools.partial(_accumulate, self.weights[name], gradient))
        return None

    def deliver(self, name: str, precision: Precision, doutput: Any, inputs: Any) -> Tensor | None:
        """Returns what autograd is to get."""
        weight = self.weights[name]
        if self.queue is not None:
            self.queue[-1].append(functools.partial(self._add, weight, precision, doutput, inputs))
        elif self.fuses:
            self._add(weight, precision, doutput, inputs)
        else:
            return precision.weight_gradient(doutput, inputs)
        if not (self.fuses and hasattr(weight, "grad_added_to_main_grad")):
            return None
        # Megatron's hooks run only if autograd gets a gradient. They add it only with zero_out_wgrad.
        weight.grad_added_to_main_grad = True
        return torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)

    def _add(self, weight: Any, precision: Precision, doutput: Any, inputs: Any) -> None:
        if self.fuses:
            overwrites = self.overwrites or getattr(weight, "overwrite_main_grad", False)
            precision.add_weight_gradient(doutput, inputs, _main_grad(weight), overwrites)
        elif weight.grad is None:
            weight.grad = precision.weight_gradient(doutput, inputs).to(weight.dtype)
        else:
            precision.add_weight_gradient(doutput, inputs, weight.grad, overwrite=False)


def _main_grad(weight: Any) -> Any:
    """Megatron's FSDP makes it on demand."""
    return weight.get_main_grad() if hasattr(weight, "get_main_grad") else getattr(weight, "main_grad", None)


def _accumulate(parameter: Tensor, gradient: Tensor) -> None:
    if parameter.grad is None:
        parameter.grad = gradient.to(parameter.dtype, memory_format=torch.contiguous_format, copy=True)
    else:
        parameter.grad += gradient
