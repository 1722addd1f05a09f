"""What `patch` returns. Pickles name these classes by this folder's path."""

import collections
import dataclasses
from typing import NamedTuple


class Entry(NamedTuple):
    name: str
    class_name: str
    note: str  # what it computes, or why it was left


class Ledger(dict[Entry, bool]):
    """What the fusion pass has looked at so far, and whether it fused it."""


@dataclasses.dataclass(frozen=True)
class PatchReport:
    """`left` has the modules that are named like norms, or nearly compute one, but were not taken.

    With `fuse=True`, `fused` and `unfused` fill as the model runs. Blocks that share a graph share their entries.
    """

    patched: tuple[Entry, ...]
    left: tuple[Entry, ...]
    ledger: Ledger | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def fused(self) -> tuple[Entry, ...]:
        return tuple(entry for entry, is_fused in (self.ledger or {}).items() if is_fused)

    @property
    def unfused(self) -> tuple[Entry, ...]:
        return tuple(entry for entry, is_fused in (self.ledger or {}).items() if not is_fused)

    def __str__(self) -> str:
        lines = [f"Patched {len(self.patched)} norms and left {len(self.left)}."]
        parts = {"patched": self.patched, "left": self.left, "fused": self.fused, "did not fuse": self.unfused}
        for verb, entries in parts.items():
            groups = collections.defaultdict(list)
            for name, class_name, note in entries:
                groups[class_name, note].append(name or "the model itself")
            for (class_name, note), names in groups.items():
                lines.append(f"  {verb} {len(names)} {class_name} ({names[0]}{', ...' * (len(names) > 1)}): {note}")
        if self.ledger is not None and not self.ledger:
            lines.append("  Nothing is fused until the model has run on a GPU.")
        return "\n".join(lines)


Entry.__module__ = Ledger.__module__ = PatchReport.__module__ = __package__
