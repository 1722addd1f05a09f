"""Whether a module is a norm of ours, and for how long that stays true. Modules that read alike share one probe."""

import collections
import inspect
import itertools
import logging
import time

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


class Recognition:
    """What a module's forward computes, and the check that this is still so.

    Without an arithmetic, `reason` says why there is none, and `is_near` whether the module is a norm all the same.
    """

    def __init__(
        self,
        original: type[torch.nn.Module],
        reads: ReadsCheck,
        arithmetic: Arithmetic | None,
        reason: str = "",
        is_near: bool = False,
    ) -> None:
        self.number = next(_numbers)
        self.forward, self.reads, self.arithmetic = original.forward, reads, arithmetic
        self.reason, self.is_near = reason, is_near
        self.arguments = tuple(inspect.signature(self.forward).parameters)[1:] if arithmetic else ()
        self._original = original
        self._narrowed: dict[PatchOptions, Recognition] = {}

    def under(self, settings: PatchOptions) -> "Recognition":
        """This recognition, limited by patch's options. Alike modules get one object, and so share compiled code."""
        if self.arithmetic is None or (allowed := self.arithmetic.under(settings)) is self.arithmetic:
            return self
        arithmetic, reason = (None, allowed) if isinstance(allowed, str) else (allowed, "")
        return self._narrowed.setdefault(
            settings, Recognition(self._original, self.reads, arithmetic, reason, is_near=True)
        )


def unrecognised(original: type[torch.nn.Module], reason: str) -> Recognition:
    return Recognition(original, ReadsCheck(Reads()), None, reason)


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
