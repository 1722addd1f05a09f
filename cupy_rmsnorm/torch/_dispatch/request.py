"""A torch call by names: its options, its tensors and the results that it asks for."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._spec.checks import checked_problem
from ..._spec.dtypes import dtype_name
from ..._spec.operands import ARGUMENTS, OPERANDS, is_backward
from ..._spec.options import Options, from_text
from ..._spec.overlap import OverlapCheck, check_storage
from ..._spec.problem import Problem
from ..._spec.strides import Spec
from .internals import has_storage, inner_tensors

LABELS = ARGUMENTS | {"x": "input", "branch": "input", "groups": "num_groups"}
Tensors = Mapping[str, Tensor]


class Request(NamedTuple):
    """A result that is also among the tensors is written there."""

    options: Options
    tensors: Tensors
    results: tuple[str, ...]

    @classmethod
    def of_operator(
        cls, tensors: Sequence[Tensor], signature: str, options: str, into: Sequence[Tensor] = ()
    ) -> "Request":
        given, _, results = (part.split() for part in signature.partition("->"))
        if len(given) != len(tensors) or "x" not in given or not results or {*given, *results} - OPERANDS.keys():
            raise ValueError(f"signature is {signature!r}; it must name the {len(tensors)} tensors, and the results")
        named = dict(zip(given, tensors, strict=True)) | dict(zip(results, into, strict=len(into) > 0))
        return cls(from_text(options), named, tuple(results))

    @property
    def backward(self) -> bool:
        return is_backward(self.results)

    def problem(self) -> Problem:
        """Raises if the call is not valid."""
        x = self.tensors["x"]
        for name, tensor in self.tensors.items():
            if tensor.device != x.device:
                raise ValueError(f"{label(name)} is on {tensor.device}, but input is on {x.device}")
            if tensor.layout != torch.strided or tensor.is_nested:
                raise TypeError(f"{label(name)} is sparse or nested; it must be a strided tensor")
        return checked_problem(self.options, {name: spec(t) for name, t in self.tensors.items()}, self.results, LABELS)

    def allocate(self) -> dict[str, Tensor]:
        """The results that are not given, uninitialised."""
        like = self.tensors["x"]
        return {
            name: like.new_empty_strided(each.shape, each.strides, dtype=getattr(torch, each.dtype))
            for name, each in self.problem().fresh
        }

    def check_memory(self) -> None:
        """That every tensor's memory is there, and that no output overlaps another tensor."""
        held = [(name, inner) for name, tensor in self.tensors.items() for inner in inner_tensors(tensor)]
        held = [(name, t) for name, t in held if has_storage(t) and t.untyped_storage().device.type != "meta"]
        for name, tensor in held:
            check_storage(label(name), tensor)
        if not self.tensors.keys().isdisjoint(self.results):
            check = OverlapCheck([(name, spec(tensor)) for name, tensor in held], self.results, LABELS)
            check([tensor.data_ptr() for _, tensor in held])


def signature_of(given: Iterable[str], results: Iterable[str]) -> str:
    """As the operators take it: "x weight -> y"."""
    return " ".join([*given, "->", *results])


def label(name: str) -> str:
    return LABELS.get(name, name)


def spec(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tuple(tensor.stride()), dtype_name(tensor.dtype))


def present(names: Sequence[str], tensors: Sequence[Tensor | None]) -> dict[str, Tensor]:
    """`tensors` may stop short of the names."""
    return {name: tensor for name, tensor in zip(names, tensors, strict=False) if tensor is not None}
