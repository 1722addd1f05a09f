"""What `patch` returns. Pickles name these classes by this folder's path."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._decode.reasons import REPLAYED


class Entry(NamedTuple):
    name: str
    class_name: str
    note: str  # what it computes, or why it was left


class Place(NamedTuple):
    """A module, by its path below a block."""

    path: str
    class_name: str


class Finding(NamedTuple):
    """What the fusion pass did at one place, or why it did nothing."""

    place: Place
    note: str
    is_fused: bool
    is_alone: bool = False  # it is a norm with nothing next to it


@dataclasses.dataclass
class Record:
    """The calls of all blocks of one class."""

    is_part: bool
    blocks: int = 0
    fused: int = 0
    unfused: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # by reason

    @property
    def calls(self) -> int:
        return self.fused + self.unfused.total()


class Ledger(dict[Entry, bool]):
    """What the fusion pass has looked at so far, and whether it fused it. A name starts with its block's class."""

    was_compiled = False  # by the user, so that its calls are not seen here
    steps: collections.Counter[str] | None = None  # with cuda_graphs=True, the decoding steps by how they ran

    def __init__(self) -> None:
        self.records: dict[str, Record] = {}  # by class
        self._lone_norms: set[Entry] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return Ledger, (), vars(self), None, iter(self.items())

    def __getattr__(self, name: str) -> object:
        """Version 0.2 pickled the entries alone."""
        if name not in ("records", "_lone_norms"):
            raise AttributeError(name)
        Ledger.__init__(self)
        return vars(self)[name]

    def record_of(self, class_name: str, is_part: bool) -> Record:
        return self.records.setdefault(class_name, Record(is_part))

    def add_refusal(self, class_name: str, reason: str) -> None:
        self[Entry(class_name, class_name, reason)] = False

    def add_findings(self, block: str, findings: Iterable[Finding]) -> None:
        for (path, class_name), note, is_fused, is_alone in findings:
            entry = Entry(".".join(filter(None, (block, path))), class_name or block, note)
            self[entry] = is_fused
            if is_alone:
                self._lone_norms.add(entry)

    def fused(self) -> list[Entry]:
        return [entry for entry, is_fused in self.items() if is_fused]

    def unfused(self) -> list[Entry]:
        """A norm that has something fused into it in training may stand alone in inference. That is no news."""
        fused = {entry.name for entry in self.fused()}
        entries = [entry for entry, is_fused in self.items() if not is_fused]
        return [entry for entry in entries if entry not in self._lone_norms or entry.name not in fused]


@dataclasses.dataclass(frozen=True)
class PatchReport:
    """`left` has the modules that are named like norms, or nearly compute one, but were not taken.

    With `fuse`, the rest fills as the model runs. Blocks that share a graph share their entries.
    """

    patched: tuple[Entry, ...]
    left: tuple[Entry, ...]
    ledger: Ledger | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def fused(self) -> tuple[Entry, ...]:
        return () if self.ledger is None else tuple(self.ledger.fused())

    @property
    def unfused(self) -> tuple[Entry, ...]:
        """What the pass saw and did not fuse, and each reason for which calls ran a block's own forward."""
        if self.ledger is None:
            return ()
        calls = [Entry(name, name, reason) for name, each in self.ledger.records.items() for reason in each.unfused]
        return (*self.ledger.unfused(), *calls)

    @property
    def share_fused(self) -> float:
        """Of all calls of blocks so far, from 0 to 1. A call that ran by parts, or that you compiled, is not fused."""
        fused, calls = self._counts()
        return fused / calls if calls else 0.0

    @property
    def share_replayed(self) -> float:
        """Of all decoding steps of `generate` so far, from 0 to 1. It is 0 if there were none."""
        steps = None if self.ledger is None else self.ledger.steps
        return steps[REPLAYED] / steps.total() if steps else 0.0

    def _counts(self) -> tuple[int, int]:
        records = [] if self.ledger is None else [each for each in self.ledger.records.values() if not each.is_part]
        return sum(each.fused for each in records), sum(each.calls for each in records)

    def __str__(self) -> str:
        heading = f"Patched {len(self.patched)} norms and left {len(self.left)}."
        lines = [*_grouped("patched", self.patched), *_grouped("left", self.left)]
        if self.ledger is not None:
            lines += _about_blocks(self.ledger)
            if steps := self.ledger.steps:
                heading += f" {self.share_replayed:.0%} of {steps.total():,} decoding steps were replayed."
                lines = [*_about_steps(steps), *lines]
            else:
                heading += f" {self._summary(self.ledger)}"
                if steps is not None:
                    lines.append("  Only the decoding steps of transformers' generate are replayed, and none has run.")
        return "\n".join([heading, *lines])

    def _summary(self, ledger: Ledger) -> str:
        if calls := self._counts()[1]:
            return f"{self.share_fused:.0%} of {calls:,} block calls ran fused."
        if ledger.was_compiled:
            return (
                "The model is compiled, so its calls are not counted, and a graph from Inductor's cache is not shown."
            )
        if ledger:
            return "Its calls were not counted."
        return "No block has run yet." if ledger.records else "It has no block with a norm in it to fuse."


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


def _about_blocks(ledger: Ledger) -> Iterator[str]:
    fused, unfused = ledger.fused(), ledger.unfused()
    for class_name, record in ledger.records.items():
        if record.calls:
            yield f"  {record.blocks} × {class_name}{', as parts of other blocks' if record.is_part else ''}"
            yield from _entries("fused", fused, class_name)
            yield from _entries("not fused", unfused, class_name)
            for reason, count in record.unfused.most_common():
                yield f"    {_calls(count)} ran unfused: {reason}."
    shown = {class_name for class_name, record in ledger.records.items() if record.calls}
    for verb, entries in (("fused", fused), ("not fused", unfused)):
        for entry in entries:
            if entry.name.partition(".")[0] not in shown:
                yield f"  {verb}: {entry.name or entry.class_name}, {entry.note}"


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


Entry.__module__ = Ledger.__module__ = PatchReport.__module__ = Record.__module__ = __package__
