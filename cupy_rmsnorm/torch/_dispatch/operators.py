"""The registered operators, for compilers, tracers and tensor subclasses.

`run` serves every call in either direction. Its signature names the tensors and the results, as in "x weight -> y", and
its options are `Options.text`; so a new operand or option changes no schema. Exported programs store all three.
`run_into` writes the results into tensors that it is given, and `results_for` allocates those. Only compiled code has
these two.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from . import kernels, prepared
from .formula import TorchFormula
from .internals import guards_suffice, intercept, is_plain, is_watched
from .request import Request, signature_of

library = torch.library.Library("cupy_rmsnorm", "DEF")
# A result keeps x's stride order, so a compiler must hand over the strides that it traced.
TAGS = (torch.Tag.pt2_compliant_tag, getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order))
library.define("run(Tensor[] tensors, str signature, str options) -> Tensor[]", tags=TAGS)
library.define("run_into(Tensor[] tensors, Tensor(a!)[] results, str signature, str options) -> ()", tags=TAGS)
library.define("results_for(Tensor[] tensors, str signature, str options) -> Tensor[]", tags=TAGS[:1])
run = torch.ops.cupy_rmsnorm.run.default
run_into = torch.ops.cupy_rmsnorm.run_into.default
results_for = torch.ops.cupy_rmsnorm.results_for.default


def dispatch(request: Request) -> dict[str, Tensor]:
    options, tensors, results = request
    found = run([*tensors.values()], signature_of(tensors, results), options.text)
    return {name: found[number] for number, name in enumerate(results)}  # an fx proxy cannot be iterated


def compute_or_show(request: Request) -> dict[str, Tensor]:
    """For code inside an autograd function: the direct launch, unless a tracer or a mode must see the operator."""
    return dispatch(request) if is_watched() else kernels.compute(request)


def decomposition(tensors: Sequence[Tensor], signature: str, options: str) -> list[Tensor]:
    request = Request.of_operator(tensors, signature, options)
    return [*TorchFormula(request.options, request.tensors).results(request.results).values()]


def _run(tensors: Sequence[Tensor], signature: str, options: str) -> list[Tensor]:
    return [*kernels.compute(Request.of_operator(tensors, signature, options)).values()]


def _run_into(tensors: Sequence[Tensor], results: Sequence[Tensor], signature: str, options: str) -> None:
    kernels.compute(Request.of_operator(tensors, signature, options, results))


def _results_for(tensors: Sequence[Tensor], signature: str, options: str) -> list[Tensor]:
    return [*Request.of_operator(tensors, signature, options).allocate().values()]


def _check_into(tensors: Sequence[Tensor], results: Sequence[Tensor], signature: str, options: str) -> None:
    Request.of_operator(tensors, signature, options, results).problem()


def _past_the_dispatcher(dispatcher: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Compiled code calls `run` from Python, and the trip through the dispatcher takes as long as the launch."""
    if keywords or len(arguments) != 3 or not guards_suffice():
        return dispatcher(*arguments, **keywords)
    tensors, signature, options = arguments
    key = signature, options, is_grad_enabled()
    if known := prepared.find(key, tensors):
        return [*known.run(*tensors)]
    is_direct = not is_watched() and all(is_plain(each) and not each.is_nested for each in tensors)
    if not is_direct or (is_grad_enabled() and any(each.requires_grad for each in tensors)):
        return dispatcher(*arguments)
    return [*kernels.compute(Request.of_operator(*arguments), key).values()]


intercept(run, _past_the_dispatcher)
library.impl(run, _run, "CompositeExplicitAutograd")
library.impl(run_into, _run_into, "CompositeExplicitAutograd")
library.impl(results_for, _results_for, "CompositeImplicitAutograd")
torch.library.register_fake(run, _results_for, lib=library)
torch.library.register_fake(run_into, _check_into, lib=library)
# A nested tensor must not reach a guard. Describing the call refuses it by name.
library.impl(run, _results_for, "AutogradNestedTensor")
