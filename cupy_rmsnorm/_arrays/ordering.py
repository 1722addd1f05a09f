"""Running a call's launches in order with the work of every library whose arrays it reads."""

from collections.abc import Collection, Sequence

from .._runtime.devices import HOST
from .._runtime.plans import Launcher
from . import streams
from .kinds import FOREIGN, INTERFACE, JAX, ArrayView, Kind


class Ordering:
    """For arrays of these kinds. `home` is x's, on whose stream the launches run."""

    def __init__(self, home: Kind, kinds: Collection[Kind], device: int) -> None:
        self._device, self._guests = device, set(kinds) - {home}
        self._has_own_streams, self._has_jax = INTERFACE in kinds, JAX in kinds
        self._borrows = device != HOST and (FOREIGN in kinds or self._has_jax or self._has_own_streams)

    def launch(self, launcher: Launcher, addresses: Sequence[int], stream: int, views: Sequence[ArrayView]) -> None:
        device = self._device
        # Another library's stream may have work before ours on these arrays, and after.
        others = {kind.stream(device) for kind in self._guests} - {stream} if self._guests else ()
        if self._has_own_streams:
            others = {*others, *(view.stream for view in views if view.stream is not None)}
        for other in others:
            streams.wait(stream, other, device)
        launcher(addresses, stream)
        for other in others:
            streams.wait(other, stream, device)
        # During a capture nothing runs, and a graph's inputs are its caller's to keep.
        if self._borrows and not streams.is_capturing(stream):
            streams.keep_alive(views, stream, device)
            if self._has_jax:
                JAX.wait_for_cupy(device)
