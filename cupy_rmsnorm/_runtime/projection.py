"""A projection's launch for one geometry."""

import struct
from collections.abc import Collection, Sequence

from .._plan.projection import plan_projection, slot_names
from .._plan.variant import Launch
from .._spec.projection import ProjectionProblem
from . import devices
from .plans import Launcher


def projection_launcher(problem: ProjectionProblem, index: int, misaligned: Collection[str]) -> Launcher | None:
    """It takes the operands' addresses in the problem's order, then the results'. None if the kernel is not to run."""
    device = devices.device(index)
    launch = plan_projection(problem, device.limits, misaligned)
    given = [*problem.operands, *map(str, range(len(problem.results)))]
    return launch and launcher_of(launch, device, given, slot_names(problem))


def launcher_of(launch: Launch, device: devices.Device, given: Sequence[str], slots: Sequence[str]) -> Launcher:
    """`given` names the addresses that it will get, and `slots` the kernel's."""
    kernel, blocks = device.kernel(launch.variant), launch.blocks
    assert isinstance(blocks, int)  # no size of such a launch is left open
    arguments = struct.pack(f"={len(launch.integers)}q", *launch.integers) + launch.reals
    places = [given.index(name) if name in given else None for name in slots]

    def launcher(addresses: Sequence[int], stream: int) -> None:
        kernel(blocks, arguments, [0 if place is None else addresses[place] for place in places], stream)

    return launcher
