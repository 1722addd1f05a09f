"""Measuring rows, in this process or side by side."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from . import side_by_side
from .race import Row
from .sections import ALONE, SECTIONS


class Job(NamedTuple):
    section: str
    name: str  # of the row

    def __str__(self) -> str:
        return f"{self.section}: {self.name}"

    def measure(self) -> Row:
        torch.manual_seed(0)
        with torch.cuda.stream(_stream()):
            return {"name": self.name, **SECTIONS[self.section].jobs[self.name]()}


@functools.cache
def _stream() -> torch.cuda.Stream:
    """A graph cannot be captured on the default one."""
    return torch.cuda.Stream()


def rows_of(jobs: Sequence[Job], at_once: int) -> Iterator[tuple[Job, Row | None]]:
    """None stands for a row whose own process has failed. In this process, a failure raises."""
    for is_alone, run in itertools.groupby(jobs, lambda job: at_once == 1 or job.section in ALONE):
        if is_alone:
            yield from ((job, job.measure()) for job in run)
            continue
        while batch := list(itertools.islice(run, at_once)):
            yield from zip(batch, side_by_side.results_of([job.measure for job in batch]), strict=True)
