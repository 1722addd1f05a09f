"""Rows that are built at the same time, each in a process of its own, and then timed one after another.

Most of a row's time goes into building and compiling its models, which needs a core and hardly the GPU.
"""

import contextlib
import faulthandler
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar

_T = TypeVar("_T")
_parent: Connection | None = None  # in a worker, until its row's turn has come
# A row that hangs while it is built would hold up every other. After this long, its process prints its stacks and ends.
_MOST_SECONDS_TO_BUILD = 600


def wait_for_turn(make_room: Callable[[], None] = lambda: None) -> None:
    """Called before any timing. In a worker, a row's first call returns once no other row is at work."""
    global _parent
    parent, _parent = _parent, None
    if parent is not None:
        make_room()
        faulthandler.cancel_dump_traceback_later()
        parent.send("built")
        parent.recv()


def _work(parent: Connection, seconds_to_build: float) -> None:
    global _parent
    while (job := parent.recv()) is not None:
        _parent = parent
        faulthandler.dump_traceback_later(seconds_to_build, exit=True)
        result = job()
        wait_for_turn()  # for a job that has timed nothing
        parent.send(result)


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, its_end = context.Pipe()
        self.process = context.Process(target=_work, args=(its_end, _MOST_SECONDS_TO_BUILD))
        self.process.start()
        its_end.close()  # so that the process's death ends a wait for it

    def send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):
            self._pipe.send(message)

    def receive(self) -> Any:
        """None if the process has failed."""
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()  # freeing its GPU memory would disturb the next row
            return None


def results_of(jobs: Sequence[Callable[[], _T]], at_once: int) -> Iterator[_T | None]:
    """In order, with None for a job whose process has failed. That process prints the error, and is replaced.

    The others go on to the next batch, since importing torch and starting its compiler take longer than most rows.
    """
    workers: list[_Worker] = []
    try:
        for start in range(0, len(jobs), at_once):
            batch = jobs[start : start + at_once]
            workers = [each for each in workers if each.process.is_alive()]
            workers += [_Worker() for _ in range(len(batch) - len(workers))]
            yield from _results_of_batch(batch, workers[: len(batch)])
        for worker in workers:
            worker.send(None)
        for worker in workers:
            worker.process.join()
    finally:
        for worker in workers:
            worker.process.terminate()


def _results_of_batch(jobs: Sequence[Callable[[], _T]], workers: Sequence[_Worker]) -> Iterator[_T | None]:
    for worker, job in zip(workers, jobs, strict=True):
        worker.send(job)
    for worker in workers:
        worker.receive()  # its row is built
    for worker in workers:
        worker.send("your turn")
        yield worker.receive()
