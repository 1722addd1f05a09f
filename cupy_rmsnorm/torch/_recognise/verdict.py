"""Whether a module is a norm of ours, and for how long that stays true. Modules that read alike share one probe."""

import collections
import inspect
import itertools
import logging
import time

import torch
from torch import Tensor

from .._dispatch.internals import is_flattened
from .._patch.classes import ModuleClass
from .agreement import isolated
from .arithmetic import Arithmetic, Settings
from .observe import Observer, Unrecognised
from .probe import Prober
from .reads import Reads, Watch

_log = logging.getLogger("cupy_rmsnorm")
# Stands for a width that sharding hides, until the first call shows the true one. Usual group sizes divide it.
_LIKELY_WIDTH = (7680,)
_numbers = itertools.count()
_known: dict[object, collections.deque["Verdict"]] = collections.defaultdict(lambda: collections.deque(maxlen=64))


class Verdict:
    def __init__(
        self,
        original: ModuleClass,
        watch: Watch,
        arithmetic: Arithmetic | None,
        reason: str = "",
        is_near: bool = False,
    ) -> None:
        """Without an arithmetic, `reason` says why, and `is_near` whether it is a norm all the same."""
        self.number = next(_numbers)
        self.forward, self.watch, self.arithmetic = original.forward, watch, arithmetic
        self.reason, self.is_near = reason, is_near
        self.arguments = tuple(inspect.signature(self.forward).parameters)[1:] if arithmetic else ()
        self._original = original
        self._narrowed: dict[Settings, Verdict] = {}

    def under(self, settings: Settings) -> "Verdict":
        """Modules that are alike get one object, so that they share prepared calls and compiled code."""
        if self.arithmetic is None or (allowed := self.arithmetic.under(settings)) is self.arithmetic:
            return self
        arithmetic, reason = (None, allowed) if isinstance(allowed, str) else (allowed, "")
        return self._narrowed.setdefault(
            settings, Verdict(self._original, self.watch, arithmetic, reason, is_near=True)
        )


def refusal(original: ModuleClass, reason: str) -> Verdict:
    return Verdict(original, Watch(Reads()), None, reason)


def judge(module: torch.nn.Module, original: ModuleClass, at_rest: bool) -> tuple[Verdict, bool]:
    """The verdict on `original`'s forward with this module's attributes, and whether that took a probe.

    `at_rest`, outside a call, the module's tensors may be shards.
    """
    is_grouped = isinstance(module, torch.nn.GroupNorm)
    declared = (module.num_channels,) if is_grouped else getattr(module, "normalized_shape", None)
    is_declared = isinstance(declared, (tuple, list)) and all(type(size) is int for size in declared)
    declared = tuple(declared) if is_declared else None  # type: ignore[arg-type]

    def shape_of(tensor: Tensor) -> tuple[int, ...]:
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
    observer = Observer(module, original, shape_of)
    verdict = isolated(_probe, observer, shapes, declared)
    vars(observer).clear()  # it lies in a cycle, which would keep the module after the model is dropped
    known.appendleft(verdict)
    _log.debug("probed %s in %.0f ms: %s", original.__name__, 1000 * (time.perf_counter() - start), verdict.reason)
    return verdict, True


def _probe(observer: Observer, shapes: dict[str, tuple[int, ...]], declared: tuple[int, ...] | None) -> Verdict:
    prober, reads = Prober(observer, shapes, declared), observer.reads
    try:
        arithmetic = prober.arithmetic()
    except Unrecognised as reason:
        return Verdict(observer.original, Watch(reads), None, str(reason), prober.is_norm)
    if not (watch := Watch(reads)).settings_hold(observer.module):
        return refusal(observer.original, "its forward changes a variable outside it")
    return Verdict(observer.original, watch, arithmetic)
