"""One step of a plan, turned into a kernel variant and the bytes of its arguments."""

import math
import struct
from collections.abc import Mapping
from typing import NamedTuple

from ._dtypes import FP8_LARGEST, ITEMSIZE, rounding_steps
from ._layout import Layout, Placement
from ._problem import Problem
from ._source import Binding, Variant
from ._tiles import GpuLimits, Tile

MAX_BLOCKS = 2**31 - 1
_WHOLE_ROWS = ("fused_forward", "fused_backward", "short_backward")


class Array(NamedTuple):
    slot: int  # in the list of addresses
    placement: Placement
    access: str = "strided"


class Step(NamedTuple):
    """kernels_cu/operand.cuh explains walkers, spans and stages."""

    kernel: str
    blocks: int
    tiles: Mapping[str, Tile]  # the first sets the block's size
    arrays: Mapping[str, Array]
    layout: Layout
    walkers: int
    spans: int
    stage: str = "none"
    early_blocks: int = 0


class Launch(NamedTuple):
    variant: Variant
    blocks: int
    threads: int
    arguments: bytes  # what follows the addresses


def macros(gpu: GpuLimits, cluster: int = 1) -> tuple[tuple[str, int], ...]:
    """What kernels_cu/intrinsics.cuh needs."""
    return ("ARCH", gpu.arch), ("CLUSTER", cluster), ("DEPENDENT_LAUNCH", int(gpu.dependent_launch))


def launch_of(step: Step, problem: Problem, gpu: GpuLimits, slots: int) -> Launch:
    if step.blocks > MAX_BLOCKS:
        raise ValueError(
            f"x has shape {problem['x'].shape}, which takes {step.blocks} blocks; the limit is {MAX_BLOCKS}"
        )
    tile = next(iter(step.tiles.values()))
    variant = Variant(
        step.kernel,
        macros=macros(gpu, tile.cluster),
        bindings=tuple(Binding(name, a.slot, a.placement.dtype, a.access) for name, a in step.arrays.items()),
        types=tuple(_types(step, problem).items()),
        constants=tuple(_constants(step, problem, tile, slots).items()),
    )
    return Launch(variant, step.blocks, tile.threads, _arguments(step, problem, slots))


def _types(step: Step, problem: Problem) -> dict[str, str]:
    layout, options, acc = step.layout, problem.options, problem.accumulator
    xhat, product = rounding_steps(
        options.rounding, problem.normalised_dtype, problem.dtype("weight"), problem.out_dtype
    )
    if product == problem.out_dtype and not ("bias" in problem or options.gates_after):
        product = None  # storing y rounds it the same way
    types = {
        "Acc": acc,
        # The margin is for the rows past the end that a walker looks ahead to.
        "Index": "u32" if max(layout.rows * layout.groups, layout.cols) < 2**30 else "u64",
        "HeldFormat": acc if options.gate_first else problem.normalised_dtype,
        "XhatFormat": xhat if xhat and not options.from_output else acc,
        "ProductFormat": product or acc,
        "OutFormat": problem.out_dtype,
    }
    for name, tile in step.tiles.items():
        cols = layout.cols if step.kernel in _WHOLE_ROWS and name == "RowTile" else 0
        types[name] = f"Tile<{', '.join(map(str, tile[:6]))}, {cols}>"
    return types


def _constants(step: Step, problem: Problem, tile: Tile, slots: int) -> dict[str, bool | int | float | str]:
    layout, options = step.layout, problem.options
    dtypes = [problem.out_dtype, *(problem.dtype(name) for name in ("x", "gate", "weight", "bias"))]
    return {
        "kSlots": slots,
        "kRowDims": len(layout.row_shape),
        "kColDims": len(layout.col_shape),
        "kRagged": layout.cols % tile.elements != 0,
        "kGrouped": bool(problem.group_axes),
        "kCentered": options.centered,
        "kOffsetsWeight": options.weight_offset != 0,
        "kActivation": f"Activation::k{(options.activation or 'none').title()}",
        "kGateFirst": options.gate_first,
        "kNarrowResults": all(ITEMSIZE[dtype] == 2 for dtype in dtypes if dtype),
        "kFromOutput": options.from_output,
        "kFp8Largest": FP8_LARGEST[options.fp8] if options.fp8 else 0.0,
        "kScaleBlock": options.block_size or 0,
        "kStage": f"Stage::k{step.stage.title()}",
        "kBlocksPerSm": tile.blocks_per_sm,
        "kStayPacked": tile.stays_packed,
        "kPrefetchToRegisters": tile.prefetches_to_registers,
        "kEarlyBlocks": step.early_blocks,
        "kBatch": step.tiles.get("ColumnTile", tile).batch,
    }


def _arguments(step: Step, problem: Problem, slots: int) -> bytes:
    """Args in kernels_cu/operand.cuh, after its addresses."""
    layout, options = step.layout, problem.options
    strides = [(0,) * (len(layout.row_shape) + len(layout.col_shape))] * slots
    for slot, placement, _ in step.arrays.values():
        strides[slot] = placement.row_strides + placement.col_strides
    integers = [layout.rows, layout.cols, layout.groups, step.walkers, step.spans, 0]
    integers += [*layout.row_shape, *layout.col_shape, *(stride for array in strides for stride in array)]
    reals = [options.eps, options.weight_offset, 1 / layout.cols if layout.cols else math.inf, math.sqrt(layout.cols)]
    real = "d" if problem.accumulator == "float64" else "f"
    return struct.pack(f"={len(integers)}q{len(reals)}{real}", *integers, *reals)
