"""The stand-ins for flash-attn, mamba_ssm and fla, each beside the Triton kernels that it stands in for."""

import functools
import gc
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cupy_rmsnorm.torch as ours

from ..harness import timing
from ..harness.section import Bar, Rows, Section, Table
from ..harness.variants import check_results
from ..harness.workloads import BF16, F32

SHAPES = ((16384, 4096), (262144, 128))
OURS, THEIRS = "ours", "theirs"
_FLASH, _MAMBA, _FLA = "flash_attn.ops.triton.layer_norm", "mamba_ssm.ops.triton.layernorm_gated", "fla.modules"
_STAND_INS = {_FLASH: ours.flash_attn, _MAMBA: ours.mamba, _FLA: ours.fla}


class Case(NamedTuple):
    home: str
    name: str  # of a module class, or of a function that takes an input, a weight and a bias
    others: tuple[torch.dtype, ...] = ()  # of the inputs after x, which have its shape
    built_with: dict[str, Any] = {}  # noqa: RUF012
    called_with: dict[str, Any] = {}  # noqa: RUF012


_PRENORM = {"prenorm": True}
CASES = {
    "flash-attn, RMSNorm": Case(_FLASH, "RMSNorm"),
    "flash-attn, RMSNorm with a residual": Case(_FLASH, "RMSNorm", (BF16,), called_with=_PRENORM),
    "flash-attn, layer_norm_fn with a float32 residual": Case(_FLASH, "layer_norm_fn", (F32,), called_with=_PRENORM),
    "flash-attn, that with a second input": Case(_FLASH, "layer_norm_fn", (F32, BF16), {}, _PRENORM),
    "flash-attn, that with dropout": Case(_FLASH, "layer_norm_fn", (F32,), {}, _PRENORM | {"dropout_p": 0.1}),
    "mamba_ssm, RMSNorm, gate first": Case(_MAMBA, "RMSNorm", (BF16,), {"norm_before_gate": False}),
    "mamba_ssm, LayerNorm": Case(_MAMBA, "LayerNorm", (BF16,)),
    **{f"fla, {name}": Case(_FLA, name) for name in ("RMSNorm", "LayerNorm", "L2Norm")},
    **{f"fla, {name}": Case(_FLA, name, (BF16,)) for name in ("FusedRMSNormGated", "FusedLayerNormGated")},
    **{f"fla, {name}": Case(_FLA, name, (BF16,)) for name in ("RMSNormGated", "LayerNormGated")},
}
Step = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]


def _step_of(library: Any, case: Case, width: int) -> Step:
    """From the inputs and the results' gradients, to the results and the inputs' gradients."""
    subject = getattr(library, case.name, None) or getattr(library.norm, case.name)
    if isinstance(subject, type):
        module = (subject() if case.name == "L2Norm" else subject(width, **case.built_with)).to("cuda", BF16)
        function, parameters, given_parameters = module, [*module.parameters()], []
    else:
        parameters = [torch.ones(width, dtype=BF16, device="cuda", requires_grad=True) for _ in range(2)]
        function, given_parameters = subject, parameters

    def step(inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
        found = function(inputs[0], *given_parameters, *inputs[1:], **case.called_with)
        results = found if isinstance(found, tuple) else (found,)
        leaves = [*inputs, *parameters]
        return [*map(Tensor.detach, results), *torch.autograd.grad(results, leaves, gradients[: len(results)])]

    return step


def _drawn(case: Case, shape: tuple[int, int]) -> tuple[list[Tensor], list[Tensor]]:
    """A step's arguments. The second result, where there is one, is the total."""
    inputs = [torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True) for dtype in (BF16, *case.others)]
    return inputs, [torch.randn_like(each) for each in inputs[:2]]


def _forget_tuning() -> None:
    """Triton then chooses each kernel's configuration again. Other rows' builds may have disturbed its first choice."""
    tuner, testing = (importlib.import_module(f"triton.{name}") for name in ("runtime.autotuner", "testing"))
    for each in gc.get_objects():
        if issubclass(type(each), tuner.Autotuner):
            each.cache.clear()
            each.cache_results = False
            each.do_bench = functools.partial(testing.do_bench, warmup=3, rep=15)


def _measure(case: Case) -> dict[str, Any]:
    libraries, left_out = {OURS: _STAND_INS[case.home]}, {}
    try:
        libraries[THEIRS] = importlib.import_module(case.home)
    except ImportError:
        left_out[case.home.partition(".")[0]] = "not installed"
    steps = {shape: {name: _step_of(each, case, shape[1]) for name, each in libraries.items()} for shape in SHAPES}
    _forget_tuning()
    for shape in SHAPES:
        arguments = _drawn(case, shape)
        found, *others = (step(*arguments) for step in steps[shape].values())
        for wanted in others if "dropout_p" not in case.called_with else ():  # the two draw other masks
            check_results(OURS, found, wanted, leading=1, most_error=0.01)
    del arguments, found, others

    timing.wait_for_turn()
    _forget_tuning()
    times = []
    for shape in SHAPES:
        sets = [_drawn(case, shape) for _ in range(4)]
        calls = {name: [functools.partial(step, *each) for each in sets] for name, step in steps[shape].items()}
        times.append({name: timing.device_microseconds(each) for name, each in calls.items()})
    return {"µs": times, "left_out": left_out}


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        for (height, width), times in zip(SHAPES, row["µs"], strict=True):
            if THEIRS in times:
                yield Bar(f"{row['name']}, {height} × {width}, over theirs", times[OURS] / times[THEIRS], 1.0)


def _cell(times: dict[str, float]) -> str:
    if THEIRS not in times:
        return f"{times[OURS]:.0f}"
    ratio = times[OURS] / times[THEIRS]
    shown = f"**{ratio:.2f}**" if round(ratio, 2) > 1 else f"{ratio:.2f}"
    return f"{times[OURS]:.0f} / {times[THEIRS]:.0f} ({shown})"


def _table(rows: Rows) -> Table:
    yield ["ours / theirs", *(f"{height} × {width}" for height, width in SHAPES)]
    for row in rows:
        yield [row["name"], *map(_cell, row["µs"])]


SECTION = Section({name: functools.partial(_measure, case) for name, case in CASES.items()}, _table, _bars)
