"""Whether a module is a norm of ours, and for how long that stays true. Modules that read alike share one probe."""

import collections
import functools
import inspect
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .agreement import isolated
from .arithmetic import Arithmetic, PatchOptions
from .internals import is_flattened
from .observe import Observer, Unrecognised
from .probe import Prober
from .reads import Reads, ReadsCheck

_log = logging.getLogger("cupy_rmsnorm")
# Stands for a width that sharding hides, until the first call shows the true one. Usual group sizes divide it.
_LIKELY_WIDTH = (7680,)
_numbers = itertools.count()
_known: dict[object, collections.deque["Recognition"]] = collections.defaultdict(lambda: collections.deque(maxlen=64))


class StandIn(NamedTuple):
    """What may run in place of a forward that launches another library's kernels."""

    library: str
    forward: Callable[..., Any]
    is_centered: bool
    settings: tuple[str, ...]  # the names of the module's attributes that the library's forward may read


class Recognition:
    """What a module's forward computes, and the check that this is still so.

    Without an arithmetic or a stand-in, `reason` says why, and `is_near` whether the module is a norm all the same.
    """

    def __init__(
        self,
        original: type[torch.nn.Module],
        reads: ReadsCheck,
        arithmetic: Arithmetic | None,
        reason: str = "",
        is_near: bool = False,
        stand_in: StandIn | None = None,
    ) -> None:
        self.number = next(_numbers)
        self.forward, self.reads, self.arithmetic = original.forward, reads, arithmetic
        self.reason, self.is_near, self.stand_in = reason, is_near, stand_in
        self.arguments = tuple(inspect.signature(self.forward).parameters)[1:] if arithmetic else ()
        self._original = original
        self._narrowed: dict[PatchOptions, Recognition] = {}

    @property
    def is_taken(self) -> bool:
        return self.arithmetic is not None or self.stand_in is not None

    def summary(self, memory_efficient: bool) -> str:
        """Of one that is taken, for the report."""
        if self.stand_in:
            return f"in place of {self.stand_in.library}'s kernels, for each kind of call on which a probe agrees"
        return self.arithmetic.summary(memory_efficient) if self.arithmetic else ""

    def under(self, settings: PatchOptions) -> "Recognition":
        """This recognition, limited by patch's options. Alike modules get one object, and so share compiled code."""
        if self.stand_in and self.stand_in.is_centered and not settings.layer_norms:
            return unrecognised(self._original, "it is a LayerNorm; layer_norms=True would take it")
        if self.arithmetic is None or (allowed := self.arithmetic.under(settings)) is self.arithmetic:
            return self
        arithmetic, reason = (None, allowed) if isinstance(allowed, str) else (allowed, "")
        return self._narrowed.setdefault(
            settings, Recognition(self._original, self.reads, arithmetic, reason, is_near=True)
        )


def unrecognised(original: type[torch.nn.Module], reason: str) -> Recognition:
    return Recognition(original, ReadsCheck(Reads()), None, reason)


@functools.cache
def standing_in(original: type[torch.nn.Module], forward: Callable[..., Any], stand_in: StandIn) -> Recognition:
    """Alike modules get one object. `forward` is the class's own, so that a new one is recognised anew."""
    return Recognition(original, ReadsCheck(Reads()), None, stand_in=stand_in)


def recognise(module: torch.nn.Module, original: type[torch.nn.Module], at_rest: bool) -> tuple[Recognition, bool]:
    """What `original`'s forward computes with this module's attributes, and whether finding that out took a probe.

    `at_rest` means outside a call, when the module's tensors may be shards.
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
    for recognition in list(known):
        tensors = [(getattr(module, name, None), shape) for name, shape in recognition.reads.tensors]
        if recognition.reads.settings_hold(module) and all(
            isinstance(t, Tensor) and shape_of(t) == s for t, s in tensors
        ):
            return recognition, False

    start = time.perf_counter()
    observer = Observer(module, original, shape_of)
    recognition = isolated(_probe, observer, shapes, declared)
    vars(observer).clear()  # it lies in a cycle, which would keep the module after the model is dropped
    known.appendleft(recognition)
    _log.debug("probed %s in %.0f ms: %s", original.__name__, 1000 * (time.perf_counter() - start), recognition.reason)
    return recognition, True


def _probe(observer: Observer, shapes: dict[str, tuple[int, ...]], declared: tuple[int, ...] | None) -> Recognition:
    prober, reads = Prober(observer, shapes, declared), observer.reads
    try:
        arithmetic = prober.arithmetic()
    except Unrecognised as reason:
        return Recognition(observer.original, ReadsCheck(reads), None, str(reason), prober.is_norm)
    if not (check := ReadsCheck(reads)).settings_hold(observer.module):
        return unrecognised(observer.original, "its forward changes a variable outside it")
    return Recognition(observer.original, check, arithmetic)
