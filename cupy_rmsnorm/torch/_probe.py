"""Recognising a norm by what it computes: its own forward runs on a stand-in, against each candidate recipe."""

import copy
import functools
import inspect
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._formula import Formula
from ._operators import FORWARD_INPUTS
from ._recipe import Recipe, apply
from ._settings import Settings, present

_F32, _BF16, _F16 = torch.float32, torch.bfloat16, torch.float16
_DTYPE_PAIRS = ((_BF16, _BF16), (_BF16, _F32), (_F32, _BF16), (_F16, _F16))  # of the input and the parameters
_WRITTEN_IN_EPS = (1e-6, 1e-5, 1e-8, 1e-12)


class Unrecognised(Exception):
    """Says why a module is left alone."""


class _Trial(NamedTuple):
    stand_in: Any
    inputs: list[Tensor]
    output: Any  # None if the module refused these inputs


def recognise(module: torch.nn.Module) -> Recipe:
    """`module` must have no submodules."""
    signature = list(inspect.signature(type(module).forward).parameters.values())[1:]
    if not 1 <= len(signature) <= 2 or any(p.kind is not p.POSITIONAL_OR_KEYWORD for p in signature):
        raise Unrecognised("its forward takes more than an input and a gate")
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        return _Prober(module, signature).recipe()


def _by_formula(shape: Any, options: tuple[Any, ...], tensors: tuple[Any, ...]) -> Tensor:
    return Formula(Settings(len(shape), *options), present(FORWARD_INPUTS, tensors)).forward(("y",))["y"]


def _agree(found: Any, wanted: Tensor, tolerance: float = 1e-5) -> bool:
    """Nearly every element agrees to float32's precision; a few may round the other way."""
    if not isinstance(found, Tensor) or found.shape != wanted.shape or found.dtype != wanted.dtype:
        return False
    found, wanted = found.detach().double(), wanted.detach().double()
    error = (found - wanted).abs() / (wanted.abs() + 0.1 * wanted.abs().mean(-1, keepdim=True) + 1e-30)
    return bool((error > tolerance).double().mean() < 0.01 and error.max() < 0.1)


class _Prober:
    def __init__(self, module: torch.nn.Module, signature: list[inspect.Parameter]) -> None:
        self.module, self.signature = module, signature
        self.random = torch.Generator().manual_seed(0)
        tensors = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        declared = getattr(module, "normalized_shape", None)
        declared = tuple(declared) if isinstance(declared, (tuple, list)) else None
        if len(tensors) > 2 or any(len(shape) != 1 and shape != declared for shape in self.shapes.values()):
            raise Unrecognised("it has tensors other than a weight and a bias")
        self.declared = declared
        self.shape = declared or max(self.shapes.values(), default=(96,))
        if math.prod(self.shape) < 2:
            self.shape = (96,)

    def trial(self, rows: tuple[int, ...], dtypes: tuple[Any, Any] = (_F32, _F32), **changes: Any) -> _Trial:
        stand_in: Any = copy.copy(self.module)
        vars(stand_in).update({k: copy.copy(v) for k, v in vars(stand_in).items() if isinstance(v, (dict, list, set))})
        vars(stand_in).update({"training": True} | changes.get("attributes", {}))
        for name, shape in self.shapes.items():
            values = torch.randn(shape, generator=self.random, dtype=_F32).to(dtypes[1]).requires_grad_()
            (stand_in._parameters if name in stand_in._parameters else stand_in._buffers)[name] = values
        # A mean shows centring, small rows show eps, and large ones show clamps.
        sizes = torch.logspace(-2 if dtypes[0] == _F16 else -7, 3, math.prod(rows), dtype=_F32)
        shape = (*rows, *changes.get("shape", self.shape))
        x = (torch.randn(shape, generator=self.random, dtype=_F32) + 0.5) * sizes.view(*rows, *[1] * len(self.shape))
        inputs = [x, 2 * torch.randn(shape, generator=self.random, dtype=_F32)][
            : changes.get("count", len(self.signature))
        ]
        inputs = [tensor.to(dtypes[0]).requires_grad_() for tensor in inputs]
        try:
            return _Trial(stand_in, inputs, type(stand_in).forward(stand_in, *[tensor.clone() for tensor in inputs]))
        except Exception:  # someone else's code, on inputs that it may not be meant for
            return _Trial(stand_in, inputs, None)

    def predict(self, recipe: Recipe, trial: _Trial) -> Tensor:
        return apply(recipe, trial.stand_in, trial.inputs[0], (*trial.inputs, None)[1], _by_formula)

    def explains(self, recipe: Recipe, trial: _Trial) -> bool:
        return trial.output is None or _agree(trial.output, self.predict(recipe, trial))

    def explains_gradients(self, recipe: Recipe, trial: _Trial) -> bool:
        leaves = [
            *trial.inputs,
            *(getattr(trial.stand_in, name) for name in (recipe["weight"], recipe["bias"]) if name),
        ]
        dy = torch.randn(trial.output.shape, generator=self.random, dtype=_F32)
        if not trial.output.requires_grad:
            return False
        found = torch.autograd.grad(trial.output, leaves, dy, retain_graph=True, allow_unused=True)
        wanted = torch.autograd.grad(self.predict(recipe, trial), leaves, dy)
        return all(_agree(a, b, 1e-2) for a, b in zip(found, wanted, strict=True))

    def structures(self) -> Iterator[Recipe]:
        """Candidates that differ in float32."""
        values, width = vars(self.module), self.shape[-1]
        epsilons: list[Any] = [name for name, value in values.items() if type(value) is float and 0 <= value < 1]
        epsilons += ["eps"] if values.get("eps", 0) is None else _WRITTEN_IN_EPS if not epsilons else []
        names = [name for name, shape in self.shapes.items() if shape == self.shape]
        parameters = [
            *itertools.permutations(names, 2),
            *((n, None) for n in names),
            *((None, n) for n in (*names, None)),
        ]
        divisors = [n for n in values.values() if type(n) is int and 1 < n < width and width % n == 0]
        group_sizes = [None, *dict.fromkeys(size for n in divisors for size in (n, width // n))]
        gates = itertools.product(("silu", "sigmoid"), (False, True)) if len(self.signature) == 2 else [(None, False)]
        for (weight, bias), eps, size, (activation, first) in itertools.product(
            parameters, epsilons, group_sizes, gates
        ):
            for offset in (0.0, 1.0) if weight else (0.0,):
                yield Recipe(
                    weight=weight,
                    bias=bias,
                    eps=eps,
                    shape=self.declared,
                    group_size=size,
                    weight_offset=offset,
                    offset_is_rounded=False,
                    rounding="once",
                    output="input",
                    activation=activation,
                    gate_first=first,
                    arguments=tuple(parameter.name for parameter in self.signature),
                    gate_is_optional=False,
                    reshapes_one_token=False,
                    memory_efficient=False,
                )

    def recipe(self) -> Recipe:
        rows = (2, max(8, 2048 // math.prod(self.shape)))
        first = self.trial(rows)
        if first.output is None:
            raise Unrecognised("its forward refused a probe of shape (batch, tokens, width)")
        recipe = next((each for each in self.structures() if self.explains(each, first)), None)
        if recipe is None:
            raise Unrecognised("it does not compute an RMSNorm over the last axis")
        others = [self.trial(rows, attributes={"training": False}), self.trial(rows[1:]), self.trial((2, 3, 4))]
        if not (recipe["weight"] or recipe["bias"] or self.declared):
            others.append(self.trial(rows, shape=(2 * self.shape[0],)))
        if not all(self.explains(recipe, trial) for trial in others):
            raise Unrecognised("what it computes depends on its mode or on its input's shape")
        if not self.explains_gradients(recipe, first):
            raise Unrecognised("its gradients are not an RMSNorm's")
        recipe["reshapes_one_token"] = not self.explains(recipe, self.trial((2, 1)))

        # Another eps shows that the attribute is the one in use. It is exact in 16 bits, to which torch 2.6 rounds it.
        eps = recipe["eps"]
        is_live = isinstance(eps, str) and getattr(self.module, eps) is not None
        trial = functools.partial(self.trial, rows, attributes={eps: 2.0**-16} if is_live else {})
        trials = [trial(dtypes) for dtypes in _DTYPE_PAIRS]
        if recipe["activation"] and self.signature[1].default is None:
            trials += (ungated := [trial(dtypes, count=1) for dtypes in ((_F32, _F32), *_DTYPE_PAIRS)])
            recipe["gate_is_optional"] = ungated[0].output is not None
        for rounding, output, offset_is_rounded in itertools.product(
            ("once", "before_weight"), ("input", "promoted", "narrow weight"), (False, True)
        ):
            recipe.update({"rounding": rounding, "output": output, "offset_is_rounded": offset_is_rounded})
            if all(self.explains(recipe, trial) for trial in trials):
                return recipe
        raise Unrecognised("it is an RMSNorm in float32, but rounds in a way that the kernels do not")
