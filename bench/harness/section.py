"""A section of the benchmark: what it measures, how it is shown, and the bars that it must meet."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Table = Iterator[list[str]]  # the heading, then the rows
Rows = Sequence[dict[str, Any]]


class Bar(NamedTuple):
    what: str
    value: float
    limit: float
    at_least: bool = False
    accepted: float | None = None  # the looser limit of a known weak spot

    @property
    def is_met(self) -> bool:
        return self._reaches(self.limit)

    @property
    def passes(self) -> bool:
        return self._reaches(self.limit if self.accepted is None else self.accepted)

    def _reaches(self, limit: float) -> bool:
        """NaN reaches none."""
        return self.value >= limit if self.at_least else self.value <= limit

    def __str__(self) -> str:
        text = f"{self.what}: {self.value:.3f}; the bar is at {'least' if self.at_least else 'most'} {self.limit:.3g}"
        return text if self.accepted is None else f"{text}, and the accepted limit {self.accepted:.3g}"


def as_markdown(table: Table) -> str:
    heading, *body = (f"| {' | '.join(cells)} |" for cells in table)
    return "\n".join([heading, "|" + "---|" * (heading.count("|") - 1), *body])


class Section(NamedTuple):
    jobs: Mapping[str, Callable[[], dict[str, Any]]]  # each gives one row
    table: Callable[[Rows], Table]
    bars: Callable[[Rows], Iterator[Bar]] = lambda rows: iter(())

    def markdown(self, rows: Rows) -> str:
        lines = [as_markdown(self.table(rows))]
        absences = collections.defaultdict(list)
        for row in rows:
            for peer, reason in row.get("left_out", {}).items():
                absences[peer, reason].append(row["name"])
        for (peer, reason), names in absences.items():
            lines += [
                "",
                f"Not compared: {peer}, at {'every row' if len(names) == len(rows) else '; '.join(names)} ({reason}).",
            ]
        return "\n".join(lines)
