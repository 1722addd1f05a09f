"""Whether a module is a norm of ours, and for how long that stays true. Modules that read alike share one probe."""

import collections
import inspect
import logging
import time
from typing import Any

import torch
from torch import Tensor

from .._dispatch.internals import is_flattened
from .agreement import isolated
from .observe import Observer, Unrecognised
from .probe import Prober
from .reads import Reads, Watch
from .recipe import Recipe, Settings

_log = logging.getLogger("cupy_rmsnorm")
# Stands for a width that sharding hides, until the first call shows the true one. Usual group sizes divide it.
_LIKELY_WIDTH = (7680,)
_known: dict[Any, collections.deque["Verdict"]] = collections.defaultdict(lambda: collections.deque(maxlen=64))


class Verdict:
    def __init__(self, original: Any, watch: Watch, recipe: Recipe | None, reason: str = "", is_near: bool = False):
        """Without a recipe, `reason` says why, and `is_near` whether it is a norm all the same."""
        self.forward, self.watch, self.recipe, self.reason, self.is_near = (
            original.forward,
            watch,
            recipe,
            reason,
            is_near,
        )
        self.arguments = tuple(inspect.signature(self.forward).parameters)[1:] if recipe else ()
        self._original = original
        self._narrowed: dict[Settings, Verdict] = {}

    def under(self, settings: Settings) -> "Verdict":
        """Modules that are alike get one object, so that they share prepared calls and compiled code."""
        if self.recipe is None or (allowed := self.recipe.under(settings)) is self.recipe:
            return self
        recipe, reason = (None, allowed) if isinstance(allowed, str) else (allowed, "")
        return self._narrowed.setdefault(settings, Verdict(self._original, self.watch, recipe, reason, True))


def refusal(original: type, reason: str) -> Verdict:
    return Verdict(original, Watch(Reads()), None, reason)


def judge(module: torch.nn.Module, original: Any, at_rest: bool) -> tuple[Verdict, bool]:
    """The verdict on `original`'s forward with this module's attributes, and whether that took a probe.

    `at_rest`, outside a call, the module's tensors may be shards.
    """
    declared = getattr(module, "normalized_shape", None)
    is_declared = isinstance(declared, (tuple, list)) and all(type(size) is int for size in declared)
    declared = tuple(declared) if is_declared else None  # type: ignore[arg-type]

    def shape_of(tensor: Any) -> tuple[int, ...]:
        shape = tuple(getattr(tensor, "ds_shape", tensor.shape))  # ZeRO-3 keeps the true one there
        return declared or _LIKELY_WIDTH if at_rest and (is_flattened(tensor) or shape == (0,)) else shape

    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *vars(module).items()]
    shapes = {name: shape_of(value) for name, value in own if isinstance(value, Tensor)}
    known = _known[original.forward, original, declared, tuple(shapes.items())]
    for verdict in list(known):
        tensors = [(getattr(module, name, None), shape) for name, shape in verdict.watch.tensors]
        if verdict.watch.settings_hold(module) and all(isinstance(t, Tensor) and shape_of(t) == s for t, s in tensors):
            return verdict, False

    start = time.perf_counter()
    verdict = isolated(_probe, Observer(module, original, shape_of), shapes, declared)
    known.appendleft(verdict)
    _log.debug("probed %s in %.0f ms: %s", original.__name__, 1000 * (time.perf_counter() - start), verdict.reason)
    return verdict, True


def _probe(observer: Observer, shapes: dict[str, tuple[int, ...]], declared: tuple[int, ...] | None) -> Verdict:
    prober, reads = Prober(observer, shapes, declared), observer.reads
    try:
        recipe = prober.recipe()
    except Unrecognised as reason:
        return Verdict(observer.original, Watch(reads), None, str(reason), prober.is_norm)
    if not (watch := Watch(reads)).settings_hold(observer.module):
        return refusal(observer.original, "its forward changes a variable outside it")
    return Verdict(observer.original, watch, recipe)
