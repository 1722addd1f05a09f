"""Where a weight's gradient goes, and when: to autograd or into main_grad, now or in backward_dw()."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._precision import Precision

Deferred = list[Callable[[], None]]


class Delivery:
    """For one forward call. `weights` are the parameters themselves, since Megatron's attributes are on them."""

    def __init__(self, weights: dict[str, Any], fuses: bool, overwrites: bool, queue: list[Deferred] | None) -> None:
        self.weights, self.fuses, self.overwrites, self.queue = weights, fuses, overwrites, queue

    def begin(self) -> None:
        """Starts a backward pass. It checks both weights before either is written."""
        for name, weight in self.weights.items():
            main_grad = getattr(weight, "main_grad", None)
            if self.fuses and weight.requires_grad and (main_grad is None or main_grad.shape != weight.shape):
                raise RuntimeError(f"fuse_wgrad_accumulation is True, so {name} needs a main_grad of its own shape")
        if self.queue is not None:
            self.queue.append([])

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
            precision.add_weight_gradient(doutput, inputs, weight.main_grad, self.overwrites)
        elif weight.grad is None:
            weight.grad = precision.weight_gradient(doutput, inputs).to(weight.dtype)
        else:
            precision.add_weight_gradient(doutput, inputs, weight.grad, overwrite=False)
