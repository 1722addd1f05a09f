"""The launch of kernels_cu/decode/projection.cu for a call, if that kernel serves it."""

import math
import struct
from collections.abc import Collection, Mapping

from .._spec.curves import ActivationSettings
from .._spec.dtypes import ITEMSIZE
from .._spec.projection import MOST_MATRICES, MOST_ROWS, NORMS_OPERANDS, ProjectionProblem
from .._spec.strides import Spec
from .layout import Layout, Placement, merged_axes
from .source import Constant
from .tile import GpuLimits
from .tiling.projection import ProjectionTile, ProjectionWork, projection_tile
from .tiling.workload import elements_per_vector
from .variant import Launch, Slot, Step, launch_of

_MOST_ELEMENTS = 2**30  # along an axis, so that the kernel can count them in 32 bits


def slot_names(problem: ProjectionProblem) -> list[str]:
    """What each of the kernel's addresses is. A result is named by its number, and an absent operand's address is 0."""
    matrices, biases = zip(*problem.linears, strict=True)
    results = [str(number) for number in range(len(problem.results))]
    return [*NORMS_OPERANDS, "addend", *matrices, *biases, *results]


def plan_projection(problem: ProjectionProblem, gpu: GpuLimits, misaligned: Collection[str] = ()) -> Launch | None:
    """None if separate calls are the only way, or the faster one."""
    specs = {**problem.operands, **{str(number): spec for number, spec in enumerate(problem.results)}}
    placements = _placements(specs)
    if placements is None or not _is_served(problem, placements):
        return None
    *row_shape, width = specs["x"].shape
    rows, activation = math.prod(row_shape), problem.settings.activation
    is_gated = bool(activation and activation.gated)
    work = ProjectionWork(
        rows=rows,
        width=width,
        outputs=tuple(specs[each.matrix].shape[0] for each in problem.linears[: 1 if is_gated else None]),
        is_gated=is_gated,
        dtype=problem.dtype,
        norm_elements=elements_per_vector(problem.norm) if problem.settings.norm else 0,
        gpu=gpu,
    )
    tile = projection_tile(work)
    if tile is None:
        return None

    layout = Layout((rows,), (width,), groups=1, rows=rows, cols=width, placements=placements)
    slots = _slots(problem, layout, work, misaligned)
    tiles = {"PanelTile": tile.panel_tile(work), "RowTile": tile.row_tile(work)}
    blocks, early_blocks = tile.blocks(work), tile.early_blocks(work)
    step = Step("projection", blocks, tiles, slots, layout, walkers=1, spans=1, early_blocks=early_blocks)
    absent = [] if "addend" in slots else ["addend"]
    return launch_of(step, problem.norm, gpu, len(slot_names(problem)), "u32", _constants(problem, work, tile), absent)


def _placements(specs: Mapping[str, Spec]) -> dict[str, Placement] | None:
    """None if some operand's rows do not lie evenly apart."""
    placements = {}
    for name, (shape, strides, dtype) in specs.items():
        runs = merged_axes(shape, range(len(shape) - 1), [strides])
        if len(runs) > 1:
            return None
        row_stride, col_stride = strides[runs[0][1]] if runs else 0, strides[-1] if shape[-1] > 1 else 1
        placements[name] = Placement(dtype, (row_stride * ITEMSIZE[dtype],), (col_stride * ITEMSIZE[dtype],))
    return placements


def _is_served(problem: ProjectionProblem, placements: Mapping[str, Placement]) -> bool:
    x, matrices = problem.operands["x"], [each.matrix for each in problem.linears]
    sizes = [size for name in matrices for size in problem.operands[name].shape]
    has_sizes = 0 < math.prod(x.shape[:-1]) <= MOST_ROWS and min(sizes) > 0 and max(sizes) <= _MOST_ELEMENTS
    # A transposed matrix would be read a few bytes at a time.
    lie_in_rows = all(placements[name].col_strides == (ITEMSIZE[problem.dtype],) for name in matrices)
    return has_sizes and lie_in_rows and len(matrices) <= MOST_MATRICES and "float64" not in (x.dtype, problem.dtype)


def _slots(
    problem: ProjectionProblem, layout: Layout, work: ProjectionWork, misaligned: Collection[str]
) -> dict[str, Slot]:
    """By the kernel's names. It knows only the first matrix, bias and output by name, and counts on from those."""
    numbers, placements = {name: number for number, name in enumerate(slot_names(problem))}, layout.placements

    def access(name: str, elements: int) -> str:
        return layout.access(placements[name], elements, is_aligned=name not in misaligned)

    slots = {name: Slot(numbers[name], placement) for name, placement in placements.items()}
    for name in slots.keys() & NORMS_OPERANDS:
        slots[name] = slots[name]._replace(access=access(name, work.norm_elements or work.elements))
    if problem.settings.returns_normalised:
        last = str(len(problem.results) - 1)
        slots["y"] = slots[last]._replace(access=access(last, work.norm_elements))
    first = problem.linears[0]
    are_aligned = all(access(each.matrix, work.elements) == "aligned" for each in problem.linears)
    slots["matrix"] = slots[first.matrix]._replace(access="aligned" if are_aligned else "shifted")
    slots["matrix_bias"] = slots.get(first.bias) or Slot(numbers[first.bias], placements["0"])
    slots["output"] = slots["0"]
    return slots


def _constants(problem: ProjectionProblem, work: ProjectionWork, tile: ProjectionTile) -> dict[str, Constant]:
    activation = problem.settings.activation or ActivationSettings("relu", gated=False)
    counts = (*work.outputs, 0, 0)
    return {
        "kNormalises": problem.settings.norm is not None,
        "kMostRows": work.most_rows,
        "kWidth": work.width,
        **{f"kOutputs{number}": counts[number] for number in range(MOST_MATRICES)},
        "kBiases": sum(1 << number for number, each in enumerate(problem.linears) if each.bias in problem.operands),
        "kRoundsBeforeBias": problem.settings.rounds_before_bias,
        "kHasCurve": problem.settings.activation is not None,
        "kGlu": activation.gated,
        "kCurve": f"Curve::k{activation.curve.title()}",
        "kRoundsCurve": activation.stepwise,
        "kAlpha": float(activation.alpha),
        "kLimitBits": f"{struct.unpack('=I', struct.pack('=f', activation.limit))[0]}u",  # C++ has no literal infinity
        "kLinearOffset": float(activation.linear_offset),
        "kPanels": tile.panels,
        "kClaimsRegisters": tile.claims_registers(work),
    }
