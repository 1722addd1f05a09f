"""Where a weight's gradient goes, and when: to autograd or into main_grad, now or in backward_dw()."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._gemm import AnyGemm

Deferred = list[Callable[[], None]]


class Delivery:
    """For one forward call. `parameters` has each one's role and name, and then itself: Megatron's marks are on it."""

    def __init__(
        self, parameters: Sequence[tuple[str, str, Tensor]] = (), fuses: bool = False, overwrites: bool = False,
        queue: list[Deferred] | None = None,
    ) -> None:  # fmt: skip
        self.parameters = [each for each in parameters if each[0].startswith("fc")]
        self.fuses, self.overwrites, self.queue = fuses, overwrites, queue
        for _, name, weight in self.parameters:
            if queue is not None and not weight.is_leaf:
                raise RuntimeError(
                    f"{name} is computed, as by a parametrization, so delay_wgrad_compute cannot deliver its gradient"
                )

    def _pieces(self, role: str) -> list[Tensor]:
        return [parameter for own, _, parameter in self.parameters if own == role]

    def begin(self) -> None:
        """Starts a backward pass. It checks both weights before either is written."""
        for role, name, weight in self.parameters if self.fuses else ():
            has_room = role.endswith("bias") or not weight.requires_grad
            if not has_room and getattr(_main_grad(weight), "shape", None) != weight.shape:
                raise RuntimeError(f"fuse_wgrad_accumulation is True, so {name} needs a main_grad of its own shape")
        if self.queue is not None:
            self.queue.append([])

    def deliver_bias(self, role: str, gradient: Tensor) -> Tensor | None:
        """Returns what autograd is to get."""
        if self.queue is None:
            return gradient
        self.queue[-1].append(functools.partial(_accumulate, self._pieces(role), gradient))
        return None

    def deliver(self, role: str, gemm: AnyGemm) -> Tensor | None:
        """Returns what autograd is to get."""
        if self.queue is None and not self.fuses:
            return gemm.run()
        weight, *_ = pieces = self._pieces(role)
        if self.queue is None:
            self._add(pieces, gemm)
        else:
            self.queue[-1].append(functools.partial(self._add, pieces, gemm))
        if not (self.fuses and hasattr(weight, "grad_added_to_main_grad")):
            return None
        # Megatron's hooks run only if autograd gets a gradient. They add it only with zero_out_wgrad.
        vars(weight)["grad_added_to_main_grad"] = True
        return torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)

    def _add(self, pieces: list[Tensor], gemm: AnyGemm) -> None:
        weight = pieces[0]
        if self.fuses:
            gemm.add_into(_main_grad(weight), self.overwrites or getattr(weight, "overwrite_main_grad", False))
        elif len(pieces) > 1:
            _accumulate(pieces, gemm.run())
        elif weight.grad is None:
            weight.grad = gemm.run().to(weight.dtype)
        else:
            gemm.add_into(weight.grad, overwrite=False)


def _main_grad(weight: Tensor) -> Any:
    """Megatron's FSDP makes it on demand."""
    return weight.get_main_grad() if hasattr(weight, "get_main_grad") else getattr(weight, "main_grad", None)


def _accumulate(pieces: list[Tensor], whole: Tensor) -> None:
    for parameter, gradient in zip(pieces, whole.split([len(each) for each in pieces]), strict=True):
        if parameter.grad is not None:
            parameter.grad += gradient
        elif parameter.requires_grad:
            parameter.grad = gradient.to(parameter.dtype, memory_format=torch.contiguous_format, copy=True)
