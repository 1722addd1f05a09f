"""Delayed scaling's state for one block."""

import struct
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._dispatch.elementwise import Description, addresses, empty_on, launch
from ._gemm import Group
from ._kept import is_captured
from ._magnitudes import may_launch, raise_entry
from ._recipes import DelayedScaling

# The matrices that get a scale, with the gradients last.
SLOTS = ("fc1_input", "fc1_weight", "fc2_input", "fc2_weight", "fc1_gradient", "fc2_gradient")
_FORWARD, _GRADIENTS = slice(4), slice(4, None)
_SCALES_STRIDE = 4  # a GEMM needs each scale aligned to 16 bytes


def _blank(length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        history = torch.zeros(length, len(SLOTS), dtype=torch.float32, device=device)
        return history, history.new_ones(len(SLOTS))


class StepScales(NamedTuple):
    values: Tensor  # one for each slot. FP8 values times these are the true ones
    # The slots that may have no history yet, as far as the host knows. One that really has none has the value 1.
    without_history: frozenset[str]
    recipe: DelayedScaling


def _factors_for(amax: Tensor, factors: Tensor, limit: float, recipe: DelayedScaling) -> Tensor:
    if recipe.scaling_factor_compute_algo:
        found = recipe.scaling_factor_compute_algo(amax, factors, limit, recipe)
    else:
        found = torch.where(amax > 0, limit / 2**recipe.margin / amax, factors)
    return found.clamp(2.0**-126, 2.0**126)  # so that a factor and its inverse are both normal numbers


class Amaxes:
    """`history[0]` gathers the present step's largest magnitudes, and the oldest follow it.

    `factors` multiply a value on its way to FP8, as Transformer Engine's scales do. Both are changed in place, so that
    a captured graph keeps them going.
    """

    def __init__(self, length: int, device: torch.device) -> None:
        self.history, self.factors = _blank(length, device)
        self._start()

    def _start(self) -> None:
        # Tensors that are given up stay alive, since a graph may still write into them, and serve again when they fit.
        self._spare: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}
        self._assume_no_history()

    def _assume_no_history(self) -> None:
        self._without_history = frozenset(SLOTS)
        self._took_a_first_scale = False  # in the present step
        self._factors_on_host: tuple[Tensor, torch.cuda.Event | None] | None = None  # and when they have arrived

    def __getstate__(self) -> dict[str, Tensor]:
        return {"history": self.history, "factors": self.factors}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.history, self.factors = state["history"], state["factors"]
        self._start()

    def fit(self, length: int, device: torch.device) -> None:
        """Goes on with a history of this length, on this device."""
        history, factors = self.history, self.factors
        if (len(history), history.device) == (length, device):
            return
        self._spare[len(history), history.device] = history, factors
        self.history, self.factors = self._spare.get((length, device)) or _blank(length, device)
        self._copy(history, factors)

    def load(self, history: Tensor, factors: Tensor) -> None:
        self.fit(len(history), self.history.device)
        self._copy(history, factors)
        self._assume_no_history()

    @torch.no_grad()
    def _copy(self, history: Tensor, factors: Tensor) -> None:
        """Of a longer history, the oldest steps are left out."""
        history, length = history.clone(), len(self.history)  # it may be our own
        kept = min(length, len(history)) - 1
        self.history.zero_()
        self.history[0], self.history[length - kept :] = history[0], history[len(history) - kept :]
        self.factors.copy_(factors)

    def record(self, slot: str, largest: Tensor) -> None:
        raise_entry(self.history, SLOTS.index(slot), largest)

    def first_scale(self, step: StepScales, slot: str, largest: Tensor) -> Tensor:
        """The step's own scale if the slot has a history after all, and otherwise the one that `largest` gives."""
        self._took_a_first_scale = True
        own, limit = step.values[SLOTS.index(slot)], step.recipe.fp8_format.value[slot.endswith("gradient")]
        factor = _factors_for(largest.view(1), torch.ones_like(largest).view(1), limit, step.recipe)
        return torch.where((own == 1) & (largest > 0), factor[0].reciprocal(), own)

    def _learn_of_history(self) -> None:
        """Finds out which slots have a history by now, so that they stop measuring their matrices first.

        The factors are copied to the host in one step and read in the next. A host that is a whole step ahead of the
        device waits for that copy. It cannot read it later instead, since all ranks must stop measuring together.
        """
        if self._factors_on_host is not None:
            (factors, arrival), self._factors_on_host = self._factors_on_host, None
            if arrival is not None:
                arrival.synchronize()
            self._without_history -= {slot for slot, each in zip(SLOTS, factors.tolist(), strict=True) if each != 1}
        if self._took_a_first_scale:
            factors, self._took_a_first_scale = self.factors.to("cpu", non_blocking=True, copy=True), False
            arrival = torch.cuda.current_stream(self.factors.device).record_event() if self.factors.is_cuda else None
            self._factors_on_host = factors, arrival

    @torch.no_grad()
    def advance(self, recipe: DelayedScaling, groups: list[Group]) -> StepScales:
        """Ends a step, and returns the next one's scales.

        A matrix that the step did not have, as a gradient under no_grad, keeps its history and its scale.
        """
        for group in groups:
            dist.all_reduce(self.history[0], dist.ReduceOp.MAX, group)
        has_own_functions = callable(recipe.amax_compute_algo) or recipe.scaling_factor_compute_algo is not None
        is_for_torch = has_own_functions or not may_launch(self.history)
        scales = self._advance_by_torch(recipe) if is_for_torch else self._advance_by_kernel(recipe)
        if not is_captured(self.factors):
            self._learn_of_history()
        return StepScales(scales, self._without_history, recipe)

    def _advance_by_torch(self, recipe: DelayedScaling) -> Tensor:
        ran = self.history[0] > 0
        for part, limit in zip((_FORWARD, _GRADIENTS), recipe.fp8_format.value, strict=True):
            history, factors, choose = self.history[:, part], self.factors[part], recipe.amax_compute_algo
            amax = choose(history) if callable(choose) else history.amax(0) if choose == "max" else history[0]
            factors.copy_(torch.where(ran[part], _factors_for(amax, factors, limit, recipe), factors))
        self.history.copy_(torch.where(ran, self.history.roll(-1, 0), self.history))
        self.history[0].zero_()
        return self.factors.reciprocal()[:, None].repeat(1, _SCALES_STRIDE)[:, 0]

    def _advance_by_kernel(self, recipe: DelayedScaling) -> Tensor:
        """The same in one launch. Torch's thirty operations take the host longer than a layer's GEMM takes the GPU."""
        scales = empty_on(self.history.device)((len(SLOTS),), (_SCALES_STRIDE,), torch.float32)
        rest = struct.pack("=q2f", len(self.history), *[limit / 2**recipe.margin for limit in recipe.fp8_format.value])
        at = addresses(self.history, self.factors, scales)
        launch(_kernel, (recipe.amax_compute_algo == "max",), self.history, 1, at, rest)
        return scales


def _kernel(_: torch.dtype, takes_largest: bool) -> Description:
    return "advance_scales", {}, {"kSlots": len(SLOTS), "kForwardSlots": _FORWARD.stop, "kTakesLargest": takes_largest}
