"""Keeping Python's garbage collector out of a stretch of code."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def leaving_no_garbage() -> Iterator[None]:
    """With no collection meanwhile, all that is made in here stays young, and collecting the young is quick."""
    try:
        with no_collection():
            yield
    finally:
        gc.collect(0)
