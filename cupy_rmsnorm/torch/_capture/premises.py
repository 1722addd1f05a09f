"""What a trace took for granted and Dynamo does not guard: which function a name stands for, and a cache's answers."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any, NamedTuple, NoReturn

from torch.overrides import TorchFunctionMode

from .refusal import Refusal

_CONSTANTS = (type(None), bool, int, float, str)
_UNCHANGING_PACKAGES = ("torch", "cupy_rmsnorm")


class CachedAnswer(NamedTuple):
    call: Callable[[], object]  # of a function under `functools.lru_cache`, with its arguments
    answer: object


class Premises:
    """The functions and cached answers that a trace used.

    `code` has each function that the trace stepped through, with its globals.
    """

    def __init__(self, code: Iterable[tuple[CodeType, dict[str, Any]]], answers: Iterable[CachedAnswer]) -> None:
        places = {
            (id(namespace), name): (namespace, name)
            for each, namespace in code
            for name in each.co_names
            if callable(namespace.get(name)) and not is_unchanging(namespace.get("__name__"))
        }
        self._namespaces = [namespace for namespace, _ in places.values()]
        self._names = [name for _, name in places.values()]
        self._functions = list(self._read_functions())
        self._answers = list(answers)

    def _read_functions(self) -> Iterable[object]:
        return map(dict.get, self._namespaces, self._names)

    def hold(self) -> bool:
        if not all(map(operator.is_, self._read_functions(), self._functions)):
            return False
        return not self._answers or all(call() == answer for call, answer in self._answers)


def is_unchanging(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _UNCHANGING_PACKAGES


def ask_cache(function: Any, args: Iterable[object] | None, kwargs: Mapping[str, object]) -> CachedAnswer:
    """Calls a function under `lru_cache`, which Dynamo would run on every call. `args` is None if any is no constant.

    Raises a Refusal unless the answer can stand in a graph as a constant.
    """
    refusal = Refusal(f"it calls `{function.__name__}`, whose cache a graph would bypass")
    if args is None:
        raise refusal
    call = functools.partial(function, *args, **kwargs)
    with _Refusing(refusal):  # a table that it draws now would take other random numbers than in its turn
        answer = call()
    if not _is_constant(answer):
        raise refusal
    return CachedAnswer(call, answer)


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS


class _Refusing(TorchFunctionMode):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__()
        self._refusal = refusal

    def __torch_function__(self, *call: object, **options: object) -> NoReturn:
        raise self._refusal
