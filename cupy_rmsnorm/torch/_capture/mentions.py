"""Whether a module's code may compute a norm that has no module of its own.

It goes by the names in the code, and only decides which modules are worth capturing.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator

from torch.nn import Module

_SURE = {"rsqrt", "rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm", "rotary_rms_norm", "modulated_norm"}
_SURE |= {"group_norm", "instance_norm", "_apply_instance_norm", "normalize"}
_REDUCTIONS = {"mean", "sum", "var", "norm", "vector_norm"}
_BESIDE_A_REDUCTION = {"sqrt", "keepdim", "keepdims"}
_MOST_FUNCTIONS = 100


def mentions_norm(module: Module) -> bool:
    """It looks in the forward, in functions that the module holds, and in the functions and methods that those name."""
    kept = [getattr(each, "func", each) for name, each in vars(module).items() if name != "forward"]
    functions = [type(module).forward, *(each for each in kept if isinstance(each, types.FunctionType))]
    return any(_mentions_norm(function, type(module)) for function in functions)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=4096)
def _mentions_norm(function: object, owner: object) -> bool:
    functions = [inspect.unwrap(function)] if isinstance(function, types.FunctionType) else []
    for each in functions:  # it grows on the way
        if not isinstance(each, types.FunctionType) or len(functions) > _MOST_FUNCTIONS:
            continue
        words = set(words_in(each.__code__))
        if each.__name__ in _SURE or words & _SURE or (words & _REDUCTIONS and words & _BESIDE_A_REDUCTION):
            return True
        if not (each.__module__ or "").startswith("torch."):
            functions += [named for named in _functions_named(words, each, owner) if named not in functions]
    return False


def words_in(code: types.CodeType) -> Iterator[str]:
    """Names of globals, attributes and keywords, also in the functions that it defines."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from words_in(constant)
        elif isinstance(constant, tuple):
            yield from (each for each in constant if isinstance(each, str))


def _functions_named(words: set[str], function: types.FunctionType, owner: object) -> Iterator[object]:
    """The functions that those words name in its globals, its class or a Python module, and those in its closure."""
    named = [function.__globals__.get(word) for word in words]
    homes = [
        vars(each) for each in named if isinstance(each, types.ModuleType) and not each.__name__.startswith("torch")
    ]
    named += [home.get(word) for home in homes for word in words]
    named += [inspect.getattr_static(owner, word, None) for word in words]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            named.append(cell.cell_contents)
    for each in named:
        found = getattr(each, "__func__", None) if isinstance(each, (staticmethod, classmethod)) else each
        if isinstance(found, types.FunctionType):
            yield inspect.unwrap(found)
