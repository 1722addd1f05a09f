"""Measuring rows, in this process or side by side."""

import functools
import gc
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .harness import side_by_side, timing
from .harness.race import Row
from .sections.every import ALONE, SECTIONS

_WORTH_COLLECTING = 1 << 30  # bytes; a collection takes longer than many a row's timing


class Job(NamedTuple):
    section: str
    name: str  # of the row

    def __str__(self) -> str:
        return f"{self.section}: {self.name}"

    def measure(self) -> Row:
        torch.manual_seed(0)
        with torch.cuda.stream(_stream()):
            row = {"name": self.name, **SECTIONS[self.section].jobs[self.name]()}
        _make_room()
        return row


@functools.cache
def _stream() -> torch.cuda.Stream:
    """A graph cannot be captured on the default one."""
    return torch.cuda.Stream()


def _make_room() -> None:
    """Frees a finished row's GPU memory for the next row, which may be another process's."""
    if torch.cuda.memory_allocated() > _WORTH_COLLECTING:
        gc.collect()
    timing.free_cached_memory()


def rows_of(jobs: Sequence[Job], at_once: int) -> Iterator[tuple[Job, Row | None]]:
    """None stands for a row whose own process has failed. In this process, a failure raises."""
    together = [job for job in jobs if at_once > 1 and job.section not in ALONE]
    yield from zip(together, side_by_side.results_of([job.measure for job in together], at_once), strict=True)
    yield from ((job, job.measure()) for job in jobs if job not in together)
