"""What `patch` returns. Pickles name both classes by this folder's path."""

import collections
import dataclasses
from typing import NamedTuple


class Entry(NamedTuple):
    name: str
    class_name: str
    note: str  # what it computes, or why it was left


@dataclasses.dataclass(frozen=True)
class PatchReport:
    """`left` has the modules that are named like norms, or nearly compute one, but were not taken."""

    patched: tuple[Entry, ...]
    left: tuple[Entry, ...]

    def __str__(self) -> str:
        lines = [f"Patched {len(self.patched)} norms and left {len(self.left)}."]
        for verb, entries in (("patched", self.patched), ("left", self.left)):
            groups = collections.defaultdict(list)
            for name, class_name, note in entries:
                groups[class_name, note].append(name or "the model itself")
            for (class_name, note), names in groups.items():
                lines.append(f"  {verb} {len(names)} {class_name} ({names[0]}{', ...' * (len(names) > 1)}): {note}")
        return "\n".join(lines)


Entry.__module__ = PatchReport.__module__ = __package__
