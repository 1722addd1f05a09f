"""What was fused in one model, and how its blocks' calls ran. The report shows it."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Entry(NamedTuple):
    name: str
    class_name: str
    note: str  # what it computes, or why it was left


class Place(NamedTuple):
    """A module, by its path below a block."""

    path: str
    class_name: str


def short_name(path: str) -> str:
    """The last part of a module's path. An index keeps its container's name: `attn.to_out.0` gives `to_out.0`."""
    parent, _, name = path.rpartition(".")
    if parent and name.isdigit():
        return f"{short_name(parent)}.{name}"
    return name


def listed(names: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


class Finding(NamedTuple):
    """What the fusion pass did at one place, or why it did nothing."""

    place: Place
    note: str
    is_fused: bool
    is_alone: bool = False  # it is a norm with nothing next to it


@dataclasses.dataclass
class BlockCalls:
    """The calls of all blocks of one class."""

    is_part: bool
    blocks: int = 0
    fused: int = 0
    unfused: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # by reason
    # Those in which some of the block's parts ran fused, by the reason why it did not run whole.
    by_parts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    @property
    def calls(self) -> int:
        return self.fused + self.by_parts.total() + self.unfused.total()


class FusionLog(dict[Entry, bool]):
    """What the fusion pass has looked at so far, and whether it fused it. A name starts with its block's class."""

    def __init__(self) -> None:
        self.was_compiled = False  # by the user, so that its calls are not seen here
        self.steps: collections.Counter[str] | None = None  # with cuda_graphs=True, the decoding steps by how they ran
        self.calls_by_class: dict[str, BlockCalls] = {}
        self.lone_norms: set[Entry] = set()  # those with nothing next to them

    def calls_of(self, class_name: str, is_part: bool) -> BlockCalls:
        return self.calls_by_class.setdefault(class_name, BlockCalls(is_part))

    def fused_calls_of_parts(self) -> int:
        return sum(each.fused for each in [*self.calls_by_class.values()] if each.is_part)

    def add_refusal(self, class_name: str, reason: str) -> None:
        self[Entry(class_name, class_name, reason)] = False

    def add_findings(self, block: str, findings: Iterable[Finding]) -> None:
        for (path, class_name), note, is_fused, is_alone in findings:
            entry = Entry(".".join(filter(None, (block, path))), class_name or block, note)
            self[entry] = is_fused
            if is_alone:
                self.lone_norms.add(entry)

    def fused(self) -> list[Entry]:
        return [entry for entry, is_fused in self.items() if is_fused]

    def unfused(self) -> list[Entry]:
        """A norm that has something fused into it in training may stand alone in inference. That is no news."""
        fused = {entry.name for entry in self.fused()}
        entries = [entry for entry, is_fused in self.items() if not is_fused]
        return [entry for entry in entries if entry not in self.lone_norms or entry.name not in fused]
