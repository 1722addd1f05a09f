"""Delayed scaling's state for one block."""

import torch
import torch.distributed as dist
from torch import Tensor

from ._gemm import Group
from ._recipes import DelayedScaling

# The matrices that get a scale, with the gradients last.
SLOTS = ("fc1_input", "fc1_weight", "fc2_input", "fc2_weight", "fc1_gradient", "fc2_gradient")
_FORWARD, _GRADIENTS = slice(4), slice(4, None)


class Amaxes:
    """`history[0]` gathers the present step's largest magnitudes, and the oldest follow it.

    `factors` multiply a value on its way to FP8, as Transformer Engine's scales do. Both are changed in place, so that
    a captured graph keeps them going.
    """

    def __init__(self, history: Tensor, factors: Tensor) -> None:
        with torch.inference_mode(False):
            self.history, self.factors = history.float().clone(), factors.float().clone()

    @classmethod
    def fitted(cls, known: "Amaxes | None", length: int, device: torch.device) -> "Amaxes":
        if known and len(known.history) == length and known.history.device == device:
            return known
        history, factors = torch.zeros(length, len(SLOTS), device=device), torch.ones(len(SLOTS), device=device)
        if known:
            kept = min(length, len(known.history)) - 1
            history[0], history[length - kept :] = known.history[0], known.history[len(known.history) - kept :]
            factors = known.factors.to(device)
        return cls(history, factors)

    def record(self, slot: str, largest: Tensor) -> None:
        if largest.numel():
            self.history[0, SLOTS.index(slot)].clamp_(min=largest.amax())

    @torch.no_grad()
    def advance(self, recipe: DelayedScaling, groups: list[Group]) -> Tensor:
        """Ends a step, and returns the next one's scales: FP8 values times these are the true ones."""
        for group in groups:
            dist.all_reduce(self.history[0], dist.ReduceOp.MAX, group)
        for part, limit in zip((_FORWARD, _GRADIENTS), recipe.fp8_format.value, strict=True):
            history, factors, choose = self.history[:, part], self.factors[part], recipe.amax_compute_algo
            amax = choose(history) if callable(choose) else history.amax(0) if choose == "max" else history[0]
            if recipe.scaling_factor_compute_algo:
                found = recipe.scaling_factor_compute_algo(amax, factors, limit, recipe)
            else:
                found = torch.where(amax > 0, limit / 2**recipe.margin / amax, factors)
            # So that a factor and its inverse are both normal numbers.
            factors.copy_(found.clamp(2.0**-126, 2.0**126))
        self.history.copy_(self.history.roll(-1, 0))
        self.history[0].zero_()
        return self.factors.reciprocal()
