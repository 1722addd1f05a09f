"""Delayed scaling's state for one block."""

import torch
import torch.distributed as dist
from torch import Tensor

from ._gemm import Group
from ._recipes import DelayedScaling

# The matrices that get a scale, with the gradients last.
SLOTS = ("fc1_input", "fc1_weight", "fc2_input", "fc2_weight", "fc1_gradient", "fc2_gradient")
_FORWARD, _GRADIENTS = slice(4), slice(4, None)


def _blank(length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        history = torch.zeros(length, len(SLOTS), dtype=torch.float32, device=device)
        return history, history.new_ones(len(SLOTS))


class Amaxes:
    """`history[0]` gathers the present step's largest magnitudes, and the oldest follow it.

    `factors` multiply a value on its way to FP8, as Transformer Engine's scales do. Both are changed in place, so that
    a captured graph keeps them going.
    """

    def __init__(self, length: int, device: torch.device) -> None:
        self.history, self.factors = _blank(length, device)

    def fit(self, length: int, device: torch.device) -> None:
        """Goes on with a history of this length, on this device."""
        history, factors = self.history, self.factors
        if (len(history), history.device) == (length, device):
            return
        # Tensors that are given up stay alive, since a graph may still write into them, and serve again when they fit.
        spare = vars(self).setdefault("_spare", {})  # one that an earlier release pickled has none
        spare[len(history), history.device] = history, factors
        self.history, self.factors = spare.get((length, device)) or _blank(length, device)
        self._copy(history, factors)

    def load(self, history: Tensor, factors: Tensor) -> None:
        self.fit(len(history), self.history.device)
        self._copy(history, factors)

    @torch.no_grad()
    def _copy(self, history: Tensor, factors: Tensor) -> None:
        """Of a longer history, the oldest steps are left out."""
        history, length = history.clone(), len(self.history)  # it may be our own
        kept = min(length, len(history)) - 1
        self.history.zero_()
        self.history[0], self.history[length - kept :] = history[0], history[len(history) - kept :]
        self.factors.copy_(factors)

    def record(self, slot: str, largest: Tensor) -> None:
        if largest.numel():
            self.history[0, SLOTS.index(slot)].clamp_(min=largest.amax())

    @torch.no_grad()
    def advance(self, recipe: DelayedScaling, groups: list[Group]) -> Tensor:
        """Ends a step, and returns the next one's scales: FP8 values times these are the true ones.

        A matrix that the step did not have, as a gradient under no_grad, keeps its history and its scale.
        """
        for group in groups:
            dist.all_reduce(self.history[0], dist.ReduceOp.MAX, group)
        ran = self.history[0] > 0
        for part, limit in zip((_FORWARD, _GRADIENTS), recipe.fp8_format.value, strict=True):
            history, factors, choose = self.history[:, part], self.factors[part], recipe.amax_compute_algo
            amax = choose(history) if callable(choose) else history.amax(0) if choose == "max" else history[0]
            if recipe.scaling_factor_compute_algo:
                found = recipe.scaling_factor_compute_algo(amax, factors, limit, recipe)
            else:
                found = torch.where(amax > 0, limit / 2**recipe.margin / amax, factors)
            # So that a factor and its inverse are both normal numbers.
            factors.copy_(torch.where(ran[part], found.clamp(2.0**-126, 2.0**126), factors))
        self.history.copy_(torch.where(ran, self.history.roll(-1, 0), self.history))
        self.history[0].zero_()
        return self.factors.reciprocal()
