"""Putting a glossary's entries into a docstring, and a true result type into a signature."""

import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

_Documented = TypeVar("_Documented", bound=Callable[..., Any])
_WIDTH = 100
_AFTER_THE_ARGUMENTS = re.compile(r"\n\n(?=Returns:|Example:)|\Z")


def documented(glossary: Mapping[str, str], /, **own: str) -> Callable[[_Documented], _Documented]:
    """Gives a function's or a class's docstring an `Args:` section, with an entry for each of its parameters.

    `own` describes those that the glossary lacks, or that mean something else here.
    """

    def add_arguments(subject: _Documented) -> _Documented:
        texts = {**glossary, **own}
        entries = [_entry(name, texts[name]) for name in inspect.signature(subject).parameters if name != "self"]
        text = inspect.cleandoc(subject.__doc__ or "")
        summary, rest = _AFTER_THE_ARGUMENTS.split(text, maxsplit=1)
        subject.__doc__ = "\n\n".join(filter(None, [summary, "\n".join(["Args:", *entries]), rest]))
        return subject

    return add_arguments


@functools.cache
def _entry(name: str, text: str) -> str:
    return textwrap.fill(f"{name}: {text}", _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)


def text_for_namesake(function: Callable[..., Any], preface: str, lists_outputs: bool) -> str:
    """An array function's docstring without its example, for a namesake that writes into no argument."""
    text = (function.__doc__ or "").partition("\n\nExample:")[0]
    in_place_of_an_output = r"\1must be None." if lists_outputs else ""
    return f"{preface}\n\n" + re.sub(r"(\n    (\w+_)?out: ).*(\n        .*)*", in_place_of_an_output, text)


def set_signature(function: Callable[..., Any], signature: inspect.Signature) -> None:
    """For a wrapper, which would otherwise show the signature of what it wraps."""
    annotations = {name: each.annotation for name, each in signature.parameters.items()}
    function.__annotations__ = annotations | {"return": signature.return_annotation}
    vars(function)["__signature__"] = signature


def result_with(function: Callable[..., Any], array_type: type) -> Any:
    """An array function's result type, for arrays of this class."""
    result = inspect.signature(function).return_annotation
    return array_type if isinstance(result, TypeVar) else result[array_type]
