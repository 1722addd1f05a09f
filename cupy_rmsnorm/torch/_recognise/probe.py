"""Recognising a norm by what it computes: its own forward runs on probes, against each candidate arithmetic."""

import collections
import dataclasses
import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._spec.options import from_text
from .._dispatch.formula import TorchFormula
from .._dispatch.norm import NormSettings
from .agreement import ROUNDING_OF_SUMS, agree
from .arithmetic import Arithmetic, Dtypes
from .observe import Observer, Unrecognised

_F64, _F32, _BF16, _F16 = torch.float64, torch.float32, torch.bfloat16, torch.float16
# Of the input and the parameters. Unless the forward refuses them, these must be explained.
_USUAL_DTYPES = ((_F32, _F32), (_BF16, _BF16), (_BF16, _F32), (_F32, _BF16), (_F16, _F16))
_ALL_FLOAT32 = Dtypes(_F32, _F32, _F32)
# Distinct primes, so that an axis is known by its size.
_ROWS = ((), (11,), (3, 7), (3, 5, 7), (3, 5, 2, 7))
_ANY_WIDTH = (96,)
_MOST_ELEMENTS = 1 << 20
# Where the normalised axis is, and the other sizes of a first probe.
_LAYOUTS: tuple[tuple[int | None, tuple[int, ...]], ...] = (
    (None, _ROWS[2]),
    (1, _ROWS[3]),
    (1, _ROWS[4]),
    (1, _ROWS[2]),
)
_FEW_16_BIT_ROUNDINGS = 0.03


class _Trial(NamedTuple):
    x: Tensor
    gate: Tensor | None
    parameters: dict[str, Tensor]
    attributes: dict[str, object]
    output: Any  # None if the forward raised, or wrote into its arguments
    counts: collections.Counter[str | None]
    is_widened: bool  # as by autocast


def _by_formula(
    norm: NormSettings, x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None = None
) -> list[Tensor]:
    given = {name: t for name, t in {"x": x, "weight": weight, "bias": bias, "gate": gate}.items() if t is not None}
    return [TorchFormula(from_text(norm.options), given).results(("y",))["y"]]


def _further_roundings(arithmetic: Arithmetic) -> list[tuple[str, ...]]:
    """Each set of the options that round a step which this arithmetic has, fewest first."""
    has_step = {
        "stepwise": arithmetic.activation is not None,
        "rounds_length": arithmetic.clamp,
        "rounds_unit_vector": arithmetic.clamp and not arithmetic.sums_squares,
    }
    names = [name for name, is_there in has_step.items() if is_there]
    return [each for count in range(len(names) + 1) for each in itertools.combinations(names, count)]


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if len(shape) == 1 else tuple(size for size in shape if size != 1)


class Prober:
    """Finds the arithmetic of one module.

    `shapes` are those of the module's tensors, and `declared` is its normalized_shape.
    """

    def __init__(
        self, observer: Observer, shapes: dict[str, tuple[int, ...]], declared: tuple[int, ...] | None
    ) -> None:
        self.observer, self.reads, self.declared = observer, observer.reads, declared
        self.signature = list(inspect.signature(observer.original.forward).parameters.values())[1:]
        self.random = torch.Generator().manual_seed(0)
        self.shape = self._shape_from(shapes)
        self.axis, self.rows = _LAYOUTS[0]
        self.is_norm = False  # in float32, on one probe

    def _shape_from(self, shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
        vectors = (shape for shape in map(_squeezed, shapes.values()) if len(shape) == 1)
        shape = self.declared or max(vectors, default=_ANY_WIDTH)
        return shape if 2 <= math.prod(shape) <= _MOST_ELEMENTS else _ANY_WIDTH

    def trial(
        self,
        rows: tuple[int, ...],
        dtypes: Dtypes = _ALL_FLOAT32,
        shape: tuple[int, ...] | None = None,
        **attributes: object,
    ) -> _Trial:
        """Runs the forward once, on random inputs with these other sizes, and with these attributes for its own."""
        parameters: dict[str, Tensor] = {}

        def random(*sizes: int) -> Tensor:
            return torch.randn(sizes, generator=self.random, dtype=_F32, device="cpu")

        def draw(name: str) -> Tensor:
            own = self.reads.tensors[name]
            if own != self.shape and not (len(_squeezed(own)) == 1 and math.prod(own) <= _MOST_ELEMENTS):
                raise Unrecognised(f"its forward uses the tensor {name}, which is no weight or bias")
            if name not in parameters:
                parameters[name] = random(*own).to(dtypes.parameters or _F32).requires_grad_()
                copies.append((parameters[name], parameters[name].detach().clone()))
            return parameters[name]

        # A mean shows centring, small rows show eps, and large ones show clamps.
        sizes = torch.logspace(3, -2 if _F16 in dtypes else -7, math.prod(rows), dtype=_F32, device="cpu")
        shape = shape or self.shape
        x = (random(*rows, *shape) + 0.5) * sizes.view(*rows, *[1] * len(shape))
        x = x.movedim(-1, self.axis or -1).contiguous().to(dtypes.x).requires_grad_()
        has_gate = len(self.signature) == 2 and dtypes.gate
        gate = (2 * random(*x.shape)).to(dtypes.gate).requires_grad_() if has_gate else None
        copies = [(tensor.clone(), tensor) for tensor in (x, gate) if tensor is not None]
        knows_width = self.reads.tensors or self.declared or self.shape != _ANY_WIDTH
        fixed = len(shape) if knows_width else 0
        start = self.axis or len(rows)
        free_axes = [axis for axis in range(x.ndim) if not start <= axis < start + fixed]
        attributes = {"training": True} | attributes
        output, counts = self.observer.run([given for given, _ in copies], free_axes, draw, attributes)
        is_unchanged = all(torch.equal(given, kept) for given, kept in copies)
        return _Trial(
            x, gate, parameters, attributes, output if is_unchanged else None, counts, self.observer.autocasts
        )

    def predict(self, arithmetic: Arithmetic, trial: _Trial) -> Tensor:
        weight, bias = (trial.parameters.get(name or "") for name in (arithmetic.weight, arithmetic.bias))
        norm = arithmetic.norm(trial.x, trial.gate, weight, memory_efficient=False, widened=trial.is_widened)
        return arithmetic.apply(norm, trial.x, trial.gate, weight, bias, _by_formula)

    def explains(self, arithmetic: Arithmetic, trial: _Trial) -> bool:
        if trial.output is None or trial.parameters.keys() != {arithmetic.weight, arithmetic.bias} - {None}:
            return False
        is_narrow = any(t is not None and t.itemsize == 2 for t in (trial.x, trial.gate, *trial.parameters.values()))
        is_loose = is_narrow and not (arithmetic.is_exact or trial.is_widened)
        tolerance = _FEW_16_BIT_ROUNDINGS if is_loose else ROUNDING_OF_SUMS
        return agree(trial.output, self.predict(arithmetic, trial), tolerance) and not self.surplus(arithmetic, trial)

    def surplus(self, arithmetic: Arithmetic, trial: _Trial) -> str | None:
        """A kind of operator that ran more often than the arithmetic accounts for."""
        additions = 1 + bool(arithmetic.weight_offset) + bool(arithmetic.bias)
        # The mean may be taken and subtracted once for the variance, and once for the result.
        means = max(trial.counts["subtraction"], 1) if arithmetic.centered else 0
        allowed = {
            "reduction": 1 + means,
            "activation": int(trial.gate is not None),
            "addition": additions,
            "subtraction": 2 if arithmetic.centered else 0,
        }
        return next((kind for kind, count in allowed.items() if trial.counts[kind] > count), None)

    def explains_gradients(self, arithmetic: Arithmetic, trial: _Trial) -> bool:
        if not trial.output.requires_grad:
            return False
        leaves = [t for t in (trial.x, trial.gate, *trial.parameters.values()) if t is not None]
        dy = torch.randn(trial.output.shape, generator=self.random, dtype=_F32, device="cpu")
        found = torch.autograd.grad(trial.output, leaves, dy, allow_unused=True)
        wanted = torch.autograd.grad(self.predict(arithmetic, trial), leaves, dy)
        return all(agree(a, b, 1e-2) for a, b in zip(found, wanted, strict=True))

    def structures(self) -> Iterator[Arithmetic]:
        """Candidates that differ in float32, made of what the forward read."""
        values = [*self.reads.attributes.values(), *(each.value for each in self.reads.outside), *self.reads.constants]
        epsilons = [*dict.fromkeys(float(v) for v in values if isinstance(v, float) and 0 <= v < 1), None, 0.0]
        if clamp := self.observer.floor is not None:
            epsilons = [self.observer.floor]
        groups = self.observer.groups
        if groups and (self.axis != 1 or len(self.signature) == 2 or self.shape[0] % groups):
            return
        names = [name for name, shape in self.reads.tensors.items() if self._fits(shape)]
        common: Any = {
            "centered": not self.observer.called.isdisjoint(("sub", "layer_norm", "group_norm")),
            "groups": groups,
            "axis": self.axis,
            "flattens": any(self.reads.tensors[name] != self.shape for name in names),
            "clamp": clamp,
        }
        if common["centered"] and clamp:
            return
        parameters = [*itertools.permutations([*names, None], 2), (None, None)]
        width = self.shape[-1]
        divisors = [n for n in values if type(n) is int and 1 < n < width and width % n == 0 and not self.axis]
        group_sizes = [None, *dict.fromkeys(size for n in divisors for size in (n, width // n))]
        gates = itertools.product(("silu", "sigmoid"), (False, True)) if len(self.signature) == 2 else [(None, False)]
        may_be_l2 = len(self.signature) == 1 and not (common["centered"] or "mean" in self.observer.called)
        candidates = itertools.product(
            (False, True) if may_be_l2 else (False,), parameters, epsilons, group_sizes, gates
        )
        for sums_squares, (weight, bias), eps, size, (activation, gate_first) in candidates:
            for offset in (0.0, 1.0) if weight and not groups else (0.0,):
                yield Arithmetic(
                    weight=weight,
                    bias=bias,
                    eps=eps,
                    shape=self.shape,
                    group_size=size,
                    weight_offset=offset,
                    activation=activation,
                    gate_first=gate_first,
                    sums_squares=sums_squares,
                    **common,
                )

    def _fits(self, shape: tuple[int, ...]) -> bool:
        return self.shape in (shape, _squeezed(shape))

    def arithmetic(self) -> Arithmetic:
        if not 1 <= len(self.signature) <= 2 or any(p.kind is not p.POSITIONAL_OR_KEYWORD for p in self.signature):
            raise Unrecognised("its forward takes more than an input and a gate")
        arithmetic = self._structure()
        self.is_norm = True
        modes = (True, False) if self.observer.reads_mode else (True,)
        for trial in (self.trial(self.rows, training=mode) for mode in modes):
            if not self.explains(arithmetic, trial):
                raise Unrecognised("what it computes depends on its mode")
            if not self.explains_gradients(arithmetic, trial):
                raise Unrecognised("its gradients are not an RMSNorm's")
        with torch.no_grad():
            return self._with_its_calls(self._with_rounding(arithmetic))

    def _structure(self) -> Arithmetic:
        """The first candidate that agrees in float32. The layout in which it does is kept for all later trials."""
        arithmetic, has_run, is_plain = None, False, len(self.shape) == 1 and len(self.signature) == 1
        for self.axis, self.rows in _LAYOUTS if is_plain else _LAYOUTS[:1]:
            trial = self.trial(self.rows)
            if self.reads.tensors and self.shape != (shape := self._shape_from(self.reads.tensors)):
                self.shape, trial = shape, self.trial(self.rows, shape=shape)
            if trial.output is not None:
                with torch.no_grad():
                    found = (each for each in self.structures() if agree(trial.output, self.predict(each, trial)))
                    arithmetic, has_run = next(found, None), True
            if arithmetic:
                break
        if not has_run:
            raise Unrecognised("its forward refuses a probe of shape (batch, tokens, width), or writes into it")
        for name, shape in self.reads.tensors.items():
            if name not in (arithmetic.weight, arithmetic.bias) if arithmetic else not self._fits(shape):
                raise Unrecognised(f"its forward uses the tensor {name}, which is no weight or bias")
        if arithmetic is None:
            raise Unrecognised("it does not compute an RMSNorm or a LayerNorm over the last axis or the channels")
        if kind := self.surplus(arithmetic, trial):
            raise Unrecognised(f"its forward runs one {kind} more than an RMSNorm does")
        if "layer_norm" in self.observer.called:  # later code may count on it, to take a view
            order = "contiguous" if trial.output.is_contiguous() else "channels last"
            return dataclasses.replace(arithmetic, fixed_order=order)
        return arithmetic

    def _exact_eps(self, arithmetic: Arithmetic) -> tuple[Arithmetic, dict[str, Any]]:
        """For the trials, an eps that is exact in 16 bits. Torch 2.6 rounds eps, and its norm must still be taken."""
        if "rms_norm" in self.observer.called and arithmetic.eps and self.reads.attributes.get("eps") == arithmetic.eps:
            return dataclasses.replace(arithmetic, eps=2.0**-16), {"eps": 2.0**-16}
        return arithmetic, {}

    def _with_rounding(self, arithmetic: Arithmetic) -> Arithmetic:
        exact, attributes = self._exact_eps(arithmetic)
        rows = (*self.rows[:-1], max(7, 1024 // math.prod(self.shape)) | 1)
        trials = [self.trial(rows, Dtypes(x, x, parameters), **attributes) for x, parameters in _USUAL_DTYPES]
        for is_exact, further, rounding, output, offset_is_rounded in itertools.product(
            (True, False),
            _further_roundings(arithmetic),
            ("once",) if arithmetic.groups else ("once", "before_weight"),
            ("input", "promoted", "narrow weight"),
            (False, True) if arithmetic.weight else (False,),
        ):
            choice: Any = {"rounding": rounding, "output": output, "offset_is_rounded": offset_is_rounded}
            tried = dataclasses.replace(exact, is_exact=is_exact, further_roundings=further, **choice)
            # Squares that are taken in float16 overflow.
            if all(t.output is None or self.explains(tried, t) or (t.x.dtype == _F16 and not is_exact) for t in trials):
                return dataclasses.replace(tried, eps=arithmetic.eps)
        raise Unrecognised("it is a norm in float32, but rounds in a way that the kernels do not")

    def _with_its_calls(self, arithmetic: Arithmetic) -> Arithmetic:
        """Adds the dtypes, ranks and sizes on which a probe ran and agreed. Only such calls go to the kernels."""
        exact, attributes = self._exact_eps(arithmetic)

        def agrees(rows: tuple[int, ...], dtypes: Dtypes, shape: tuple[int, ...] | None = None) -> bool:
            tried = dataclasses.replace(exact, shape=shape) if shape else exact
            return self.explains(tried, self.trial(rows, dtypes, shape, **attributes)) and not (
                self.observer.reads_mode
                and not self.explains(tried, self.trial(rows, dtypes, shape, training=False, **attributes))
            )

        has_parameters, is_gated = bool(arithmetic.weight or arithmetic.bias), len(self.signature) == 2
        may_lack_gate = not is_gated or self.signature[1].default is None
        every: list[Dtypes] = []
        for family in ((_F32, _BF16, _F16), (_F64,)):
            gates: list[torch.dtype | None] = list(family) if is_gated else []
            if may_lack_gate:
                gates.append(None)
            every += map(Dtypes._make, itertools.product(family, gates, family if has_parameters else [None]))
        dtypes = [each for each in every if agrees(self.rows, each)]
        if every[0] not in dtypes:
            raise Unrecognised("what it computes depends on its mode")
        # A forward that never looks at the shape cannot treat dtypes differently at another rank.
        others = dtypes[1:] if self.observer.reads_shape else []
        ranks = [
            len(rows) + len(self.shape)
            for rows in (_ROWS[1:] if self.axis else _ROWS)
            if agrees(rows, dtypes[0]) and all(agrees(rows, each) for each in others)
        ]
        knows_width = has_parameters or self.declared or arithmetic.group_size or arithmetic.groups
        is_any_width = not knows_width and agrees(self.rows, dtypes[0], (250,))
        self.observer.autocasts = self.observer.autocast_matters
        widened = tuple(each for each in every if agrees(self.rows, each)) if self.observer.autocasts else None
        return dataclasses.replace(
            arithmetic,
            shape=None if is_any_width else arithmetic.shape,
            dtypes=tuple(dtypes),
            ranks=tuple(ranks),
            least_sizes=tuple((*key, least) for key, least in self.observer.least_sizes.items()),
            widened_dtypes=widened,
            native=self.observer.native,
        )
