"""Why a call runs its block's own forward."""

import contextlib

import torch


def summary_of(error: Exception) -> str:
    """As much of an error's text as fits into a line of the report."""
    return str(error).strip().partition("\n")[0][:120]


class Refusal(Exception):
    """Its text goes into the report. It says what happened and, where the user can do something, what."""

    def __init__(self, reason: str, tries_parts: bool = True) -> None:
        super().__init__(reason)
        self.reason = reason
        self.tries_parts = tries_parts  # whether the block's children may be captured in its place

    @classmethod
    def of_failure(cls, error: Exception) -> "Refusal":
        reason = f"fusing does not work with torch {torch.__version__} and the libraries beside it"
        return cls(f"{reason} ({type(error).__name__}: {summary_of(error)})", tries_parts=False)

    def without_frames(self) -> "Refusal":
        """Drops the traceback, whose frames hold the block. Kept in a variable, it would make a cycle with them."""
        self.__context__ = None
        return self.with_traceback(None)

    def around_own_forward(self, block: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def confirm(self) -> None:
        """Called once the block's own forward has served the call without raising."""


class FailedInLayer(Refusal):
    """A trace has failed inside the module at `path`. `namespaces` are the globals of the code that it had reached."""

    def __init__(self, reason: str, path: str, namespaces: list[dict[str, object]]) -> None:
        super().__init__(reason)
        self.path, self.namespaces = path, namespaces
