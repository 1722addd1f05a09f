"""Rows that are built at the same time, each in a process of its own, and then timed one after another.

Most of a row's time goes into building and compiling its models, which needs a core and hardly the GPU.
"""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import TypeVar

_T = TypeVar("_T")
_parent: Connection | None = None  # in a row's process, until its turn has come


def wait_for_turn() -> None:
    """Called before any timing. In a row's process, the first call returns once no other row is at work."""
    global _parent
    parent, _parent = _parent, None
    if parent is not None:
        parent.send("built")
        parent.recv()


def _work(job: Callable[[], object], parent: Connection) -> None:
    global _parent
    _parent = parent
    result = job()
    wait_for_turn()  # for a job that has timed nothing
    parent.send(result)


def results_of(jobs: Sequence[Callable[[], _T]]) -> Iterator[_T | None]:
    """In order, with None for a job whose process has failed. That process prints the error."""
    context, workers = multiprocessing.get_context("spawn"), []
    try:
        for job in jobs:
            own_end, its_end = context.Pipe()
            process = context.Process(target=_work, args=(job, its_end))
            process.start()
            its_end.close()  # so that the process's death ends a wait for it
            workers.append((process, own_end))
        for process, pipe in workers:
            try:
                pipe.recv()
            except EOFError:
                process.join()
        for process, pipe in workers:
            result = None
            with contextlib.suppress(EOFError, ConnectionError):
                pipe.send("your turn")
                result = pipe.recv()
            process.join()  # freeing its GPU memory would disturb the next
            yield result
    finally:
        for process, _ in workers:
            process.terminate()
