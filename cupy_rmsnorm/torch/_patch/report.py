"""What `patch` returns."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator

from ..._help.docstrings import documented
from .. import _stored
from .._decode.reasons import REPLAYED
from .._fusion.log import Entry, FusionLog


@documented(
    {},
    patched="an entry for each norm that was taken.",
    left="an entry for each module that is named like a norm, or nearly computes one, and was not taken.",
    log="what the properties are read from, or None without fuse.",
)
@dataclasses.dataclass(frozen=True)
class PatchReport:
    """What `patch` has done. Print it to read it.

    Each entry has a `name`, a `class_name` and a `note`. With `fuse`, the properties `fused`, `unfused`,
    `share_fused` and `share_replayed` fill as the model runs. Blocks that share a graph share their entries.
    """

    __module__ = "cupy_rmsnorm.torch"

    patched: tuple[Entry, ...]
    left: tuple[Entry, ...]
    log: FusionLog | None = dataclasses.field(default=None, repr=False, compare=False)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(_stored.report(state))

    @property
    def fused(self) -> tuple[Entry, ...]:
        return () if self.log is None else tuple(self.log.fused())

    @property
    def unfused(self) -> tuple[Entry, ...]:
        """What the pass saw and did not fuse, and each reason for which calls ran a block's own forward."""
        if self.log is None:
            return ()
        by_class = self.log.calls_by_class.items()
        calls = [Entry(name, name, reason) for name, each in by_class for reason in each.by_parts + each.unfused]
        return (*self.log.unfused(), *calls)

    @property
    def share_fused(self) -> float:
        """Of all calls of blocks so far, from 0 to 1, those that ran fused, whole or by parts."""
        whole, by_parts, calls = self._counts()
        return (whole + by_parts) / calls if calls else 0.0

    @property
    def share_replayed(self) -> float:
        """Of all decoding steps of `generate` so far, from 0 to 1. It is 0 if there were none."""
        steps = None if self.log is None else self.log.steps
        return steps[REPLAYED] / steps.total() if steps else 0.0

    def _counts(self) -> tuple[int, int, int]:
        """The calls of blocks that ran fused whole, those that did by parts, and all."""
        blocks = [each for each in self.log.calls_by_class.values() if not each.is_part] if self.log is not None else []
        by_parts = sum(each.by_parts.total() for each in blocks)
        return sum(each.fused for each in blocks), by_parts, sum(each.calls for each in blocks)

    def __str__(self) -> str:
        heading = f"Patched {len(self.patched)} norms and left {len(self.left)}."
        lines = [*_grouped("patched", self.patched), *_grouped("left", self.left)]
        if self.log is not None:
            lines += _about_blocks(self.log)
            if steps := self.log.steps:
                heading += f" {self.share_replayed:.0%} of {steps.total():,} decoding steps were replayed."
                lines = [*_about_steps(steps), *lines]
            else:
                heading += f" {self._summary(self.log)}"
                if steps is not None:
                    lines.append("  Only the decoding steps of transformers' generate are replayed, and none has run.")
        return "\n".join([heading, *lines])

    def _summary(self, log: FusionLog) -> str:
        _, by_parts, calls = self._counts()
        if calls:
            of_parts = f", {by_parts:,} of them by parts" if by_parts else ""
            return f"{self.share_fused:.0%} of {calls:,} block calls ran fused{of_parts}."
        if log.was_compiled:
            return (
                "The model is compiled, so its calls are not counted, and a graph from Inductor's cache is not shown."
            )
        if log:
            return "Its calls were not counted."
        return (
            "No block has run yet."
            if log.calls_by_class
            else "No block was found: no module in it has a norm that could be fused."
        )


def _grouped(verb: str, entries: Iterable[Entry]) -> Iterator[str]:
    groups = collections.defaultdict(list)
    for name, class_name, note in entries:
        groups[class_name, note].append(name or "the model itself")
    for (class_name, note), names in groups.items():
        examples = names[0] if len(names) == 1 else f"{names[0]}, ..."
        yield f"  {verb} {len(names)} {class_name} ({examples}): {note}"


def _about_steps(steps: collections.Counter[str]) -> Iterator[str]:
    for reason, count in steps.most_common():
        if reason != REPLAYED:
            yield f"  {'1 step was' if count == 1 else f'{count:,} steps were'} not: {reason}."


def _about_blocks(log: FusionLog) -> Iterator[str]:
    fused, unfused = log.fused(), log.unfused()
    for class_name, record in log.calls_by_class.items():
        if record.calls:
            yield f"  {record.blocks} × {class_name}{', as parts of other blocks' if record.is_part else ''}"
            yield from _entries("fused", fused, class_name)
            yield from _entries("not fused", unfused, class_name)
            for reason, _ in (record.by_parts + record.unfused).most_common():
                yield f"    {_how_they_ran(record.by_parts[reason], record.unfused[reason])}: {reason}."
    shown = {class_name for class_name, record in log.calls_by_class.items() if record.calls}
    for verb, entries in (("fused", fused), ("not fused", unfused)):
        for entry in entries:
            if entry.name.partition(".")[0] not in shown:
                yield f"  {verb}: {entry.name or entry.class_name}, {entry.note}"


def _how_they_ran(by_parts: int, unfused: int) -> str:
    if not by_parts:
        return f"{_calls(unfused)} ran unfused"
    return f"{_calls(by_parts)} ran fused by parts" + (f", and {unfused:,} unfused" if unfused else "")


def _calls(count: int) -> str:
    return "1 call" if count == 1 else f"{count:,} calls"


def _entries(verb: str, entries: Iterable[Entry], block: str) -> Iterator[str]:
    paths = collections.defaultdict(list)
    for entry in entries:
        owner, _, path = entry.name.partition(".")
        if owner == block:
            paths[entry.note].append(path or "its own forward")
    for note, places in paths.items():
        yield f"    {verb} in {' and '.join(places)}: {note}"
