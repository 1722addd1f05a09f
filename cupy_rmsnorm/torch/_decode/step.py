"""The step whose Python is running on this thread: whose code it runs, and which attention masks it makes.

A replay runs no Python. That is safe for the libraries below, whose forwards only launch kernels and set attributes
that `snapshot` sees. Any other code may count its calls, print or read the clock, so the step stops before it runs.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor

from .._dispatch.garbage import no_collection
from . import internals
from .head import FinalNorms
from .reasons import NotReplayed

Namespace = dict[str, Any]  # a Python module's globals

KNOWN_HOMES = ("torch", "transformers", "peft", "accelerate.utils", "huggingface_hub", "kernels", "cupy_rmsnorm")
_KNOWN_STANDARD_HOMES = sys.stdlib_module_names - {"unittest", "random", "secrets", "uuid", "datetime"}
# What runs below these is not the model's doing: a lazy import, a log's handler, a block's guards, or the compiling
# of a kernel.
_SERVICES = (
    "importlib",
    "logging",
    "warnings",
    "cupy_rmsnorm._runtime",
    "cupy_rmsnorm.torch._dispatch",
    "cupy_rmsnorm.torch._capture.dynamo",
)
_OUR_FOLDER = str(Path(__file__).parents[2])
_MASKS_HOME, _MASK_MAKER = "transformers.masking_utils", "sdpa_mask"
_CAUSAL = "causal_mask_function"
# Each of these lets a query see one run of keys that includes its own, and so do any of them together.
_RUN_MASKS = {_CAUSAL, "sliding_window_overlay.<locals>.inner_mask", "chunked_overlay.<locals>.inner_mask"}


class Mask(NamedTuple):
    """One that transformers has made for the cache's keys."""

    tensor: Tensor | None  # (batch, 1, 1, length), and True where a key is seen
    length: int
    window: int | None
    is_one_run: bool  # whether the keys that a row sees lie side by side, in this step and in every later one


class _Running(threading.local):
    step: "DecodingStep | None" = None


running = _Running()


class DecodingStep:
    """A capture runs the code that its rehearsal ran, so it is followed only until it has made as many masks."""

    def __init__(
        self, final_norms: FinalNorms, padding_stays_in_front: bool, masks_of_rehearsal: int | None = None
    ) -> None:
        self.is_rehearsal, self._masks_of_rehearsal = masks_of_rehearsal is None, masks_of_rehearsal
        self.final_norms = final_norms
        self.masks: list[Mask] = []
        self.shared: dict[Hashable, Any] = {}  # what the layers' attention works out once for all of them
        self._padding_stays_in_front = padding_stays_in_front
        self._namespaces: dict[int, Namespace] = {}  # by id

    @property
    def namespaces(self) -> list[Namespace]:
        """Those of the code that has run, but for our own."""
        return [each for each in self._namespaces.values() if not _is_in(_home_of(each), ("cupy_rmsnorm",))]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # The finalisers that a collection runs would count as the step's code.
        with no_collection(), _tracing_calls(self._on_call):
            running.step = self
            try:
                yield
            finally:
                running.step = None
            # Python stops tracing once the trace function has raised, and C code may have swallowed what it raised.
            if sys.gettrace() != self._on_call and len(self.masks) != self._masks_of_rehearsal:
                raise NotReplayed("the step's Python could not be followed to its end")

    def unwatched(self) -> contextlib.AbstractContextManager[None]:
        """For tracing a block, which runs none of its code."""
        return _tracing_calls(None)

    def note_traced_code(self, traced: Iterable[tuple[CodeType, Namespace]]) -> None:
        """A block's graph stands for this code, and repeats in Python whatever that changes."""
        for code, namespace in traced:
            if id(namespace) not in self._namespaces and not self._accept(code, namespace):
                raise _not_known(code, namespace)

    def _on_call(self, frame: FrameType, event: str, _: object) -> Callable[..., Any] | None:
        code, namespace = frame.f_code, frame.f_globals
        if id(namespace) not in self._namespaces and not (self._accept(code, namespace) or _is_in_a_service(frame)):
            raise _not_known(code, namespace)
        if code.co_name == _MASK_MAKER and _home_of(namespace) == _MASKS_HOME:
            return self._noting_mask(frame)
        return None

    def _accept(self, code: CodeType, namespace: Namespace) -> bool:
        if _is_known_home(_home_of(namespace)):
            self._namespaces[id(namespace)] = namespace
            return True
        # A patched module's forward is our code with its class's globals.
        return code.co_filename.startswith(_OUR_FOLDER) or internals.is_code_of_a_graph(code)

    def _noting_mask(self, frame: FrameType) -> Callable[..., Any] | None:
        """A function that Python calls with the frame's result."""
        given = frame.f_locals
        if not isinstance(given["q_offset"], Tensor):  # it is for other keys, such as the encoder's
            return None
        length, window = given["kv_length"], given["local_size"]
        conditions = _conditions_of(given["mask_function"])
        is_one_run = self._padding_stays_in_front and _CAUSAL in conditions and conditions <= _RUN_MASKS

        def on_return(frame: FrameType, event: str, result: Any) -> None:
            if event == "return":
                self.masks.append(Mask(result, length, window, is_one_run))
                if len(self.masks) == self._masks_of_rehearsal:
                    sys.settrace(None)

        frame.f_trace_lines = False
        return on_return


@contextlib.contextmanager
def _tracing_calls(on_call: Any) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


def _conditions_of(mask_function: Any) -> set[str]:
    """The names of the functions that must all allow a key."""
    if mask_function.__module__ != _MASKS_HOME:
        return {mask_function.__module__}
    if mask_function.__name__ != "and_mask":
        return {mask_function.__qualname__}
    parts = inspect.getclosurevars(mask_function).nonlocals["mask_functions"]
    return {name for part in parts for name in _conditions_of(part)}


def _home_of(namespace: Namespace) -> str:
    return namespace.get("__name__") or ""


def _is_in(home: str, packages: Iterable[str]) -> bool:
    return any(home == package or home.startswith(f"{package}.") for package in packages)


def _is_known_home(home: str) -> bool:
    is_standard = home.partition(".")[0] in _KNOWN_STANDARD_HOMES or home.startswith("namedtuple_")
    return is_standard or _is_in(home, KNOWN_HOMES)


def is_known_function(function: object) -> bool:
    """It goes by the code's globals, since `functools.wraps` copies a function's module name."""
    return _is_known_home(_home_of(getattr(function, "__globals__", {})))


def _is_in_a_service(frame: FrameType) -> bool:
    caller = frame.f_back
    while caller is not None and _home_of(caller.f_globals) != f"{__package__}.recording":
        if _is_in(_home_of(caller.f_globals), _SERVICES):
            return True
        caller = caller.f_back
    return False


def _not_known(code: CodeType, namespace: Namespace) -> NotReplayed:
    name = getattr(code, "co_qualname", code.co_name)
    return NotReplayed(
        f"the step runs `{name}` from {_home_of(namespace) or code.co_filename}. A replay runs no Python, "
        "so only the code of torch, transformers and PEFT is replayed"
    )
