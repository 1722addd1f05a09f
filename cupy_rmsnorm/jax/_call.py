"""A call by names. It is the one parameter of each primitive."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from .._spec.checks import checked_problem
from .._spec.operands import ARGUMENTS, is_backward
from .._spec.options import Options, from_text
from .._spec.problem import Problem
from .._spec.strides import dense


@dataclasses.dataclass(frozen=True)
class NamedCall:
    options: Options
    given: tuple[str, ...]
    results: tuple[str, ...]

    @classmethod
    def from_text(cls, text: str) -> "NamedCall":
        """From its repr, which stored programs hold."""
        signature, brace, options = text.partition("{")
        given, _, results = (tuple(part.split()) for part in signature.partition("->"))
        return cls(from_text(brace + options), given, results)

    @property
    def backward(self) -> bool:
        return is_backward(self.results)

    def named(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """Any that follow the operands are left out."""
        return dict(zip(self.given, arrays, strict=False))

    def problem(self, arrays: Sequence[Any]) -> Problem:
        """For anything with shapes and dtypes. Raises if the call is not valid."""
        specs = {name: dense(each.shape, each.dtype.name) for name, each in self.named(arrays).items()}
        return checked_problem(self.options, specs, self.results, ARGUMENTS)

    def __repr__(self) -> str:
        return f"{' '.join(self.given)} -> {' '.join(self.results)} {self.options.text}"
