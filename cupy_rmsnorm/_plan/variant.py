"""One step of a plan, turned into a kernel variant and its arguments."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._spec.dtypes import FP8_LARGEST, ITEMSIZE
from .._spec.operands import OPERANDS, Role
from .._spec.problem import Problem
from .._spec.rounding import ROUNDED
from .layout import Layout, Placement
from .rotation import RotaryLayout
from .sizes import Integer
from .source import Binding, Constant, Variant, type_name
from .tile import GpuLimits, Tile

_WHOLE_ROWS = ("fused_forward", "fused_backward", "short_backward", "projection", "cached_heads")


class Slot(NamedTuple):
    """An operand or a scratch array, as a step reaches it."""

    number: int  # in the list of addresses
    placement: Placement
    access: str = "strided"


class Step(NamedTuple):
    """kernels_cu/tile/operand.cuh explains walkers, spans and stages."""

    kernel: str
    blocks: Integer
    tiles: Mapping[str, Tile]  # the first sets the block's size
    slots: Mapping[str, Slot]  # the kernel has a type for each whose name is an identifier
    layout: Layout
    walkers: Integer
    spans: int
    stage: str = "none"
    early_blocks: int = 0
    first_axis_bits: int = 0  # of tiled_copy
    pads_target: bool = False
    is_channels_last: bool = False  # of GroupNorm's kernels


class Launch(NamedTuple):
    """The kernel's arguments are the addresses, then `integers` in 64 bits, then `reals`."""

    variant: Variant
    blocks: Integer
    integers: tuple[Integer, ...]
    reals: bytes


def macros(gpu: GpuLimits, cluster: int = 1) -> tuple[tuple[str, int], ...]:
    """What kernels_cu/device/intrinsics.cuh needs."""
    return ("ARCH", gpu.arch), ("CLUSTER", cluster), ("DEPENDENT_LAUNCH", int(gpu.dependent_launch))


def launch_of(
    step: Step,
    problem: Problem,
    gpu: GpuLimits,
    slots: int,
    index: str,
    constants: Mapping[str, Constant] | None = None,
    absent: Sequence[str] = (),
) -> Launch:
    """`index` is the type that numbers rows and columns.

    A kernel that does more than the problem's norm has `constants` of its own, and operands that may be `absent`.
    """
    tile = next(iter(step.tiles.values()))
    variant = Variant(
        step.kernel,
        tile.threads,
        macros=macros(gpu, tile.cluster),
        bindings=tuple(_binding(name, slot, problem) for name, slot in step.slots.items() if name.isidentifier()),
        types=(*_types(step, problem, index).items(), *((type_name(name), "Absent") for name in absent)),
        constants=(
            *_constants(step, problem, tile, slots).items(),
            *(constants or {}).items(),
            ("kSmCount", gpu.sm_count),
        ),
    )
    return Launch(variant, step.blocks, *_arguments(step, problem, slots))


def _binding(name: str, slot: Slot, problem: Problem) -> Binding:
    is_grouped = name in OPERANDS and OPERANDS[name].role is Role.PARAMETER and problem.is_grouped(name)
    return Binding(name, slot.number, slot.placement.dtype, slot.access, is_grouped)


def _enumerator(kind: str, name: str | None) -> str:
    return f"{kind}::k{(name or 'none').title().replace('_', '')}"


def _types(step: Step, problem: Problem, index: str) -> dict[str, str]:
    layout, acc = step.layout, problem.accumulator
    formats = problem.roundings
    if problem.from_output:  # an xhat that is recovered from y has been rounded already
        formats.pop("xhat", None)
    held = problem.normalised_dtype
    if problem.options.keeps_total_wide:
        held = acc
    elif problem.options.gate_first or (problem.options.rotate_first and "cos" in problem):
        held = min(formats.get("gated") or formats.get("rotated") or acc, acc, key=ITEMSIZE.__getitem__)
    types = {
        "Acc": acc,
        "Index": index,
        "HeldFormat": held,
        "OutFormat": problem.out_dtype,
        **{f"{name.title()}Format": formats.get(name, "float64") for name in ROUNDED},
    }
    for name, tile in step.tiles.items():
        cols = layout.cols if step.kernel in _WHOLE_ROWS and name == "RowTile" else 0
        if name == "PanelTile" and layout.cols % tile.span == 0:  # so that no load needs a test of its column
            cols = tile.span
        partner = RotaryLayout.of(problem, layout).partner(tile, cols > 0) if "cos" in step.slots else None
        rest = f", {_enumerator('Partner', partner)}" if partner else ""
        types[name] = f"Tile<{', '.join(map(str, tile[:6]))}, {cols}{rest}>"
    return types


def _constants(step: Step, problem: Problem, tile: Tile, slots: int) -> dict[str, bool | int | float | str]:
    layout, options, rotation = step.layout, problem.options, RotaryLayout.of(problem, step.layout)
    dtypes = [problem.out_dtype, *(problem.dtype(name) for name in ("x", "gate", "weight", "bias"))]
    return {
        "kSlots": slots,
        "kRowDims": len(layout.row_shape),
        "kColDims": len(layout.col_shape),
        "kRagged": layout.cols % tile.elements != 0,
        "kGrouped": bool(problem.group_axes) and step.kernel != "tiled_copy",
        "kOwnsGroups": tile.owns_groups,
        "kVariesWithinGroups": problem.varies_within_groups,
        "kLastUse": tile.is_last_use,
        "kCentered": options.centered,
        "kClamps": options.clamp,
        "kStartsStream": options.starts_stream,
        "kSkipsNorm": options.skips_norm,
        "kOffsetsWeight": options.weight_offset != 0,
        "kActivation": _enumerator("Activation", options.activation),
        "kPostActivation": _enumerator("Activation", options.post_activation),
        "kStepwise": options.stepwise,
        "kRotaryCols": rotation.cols,
        "kHeadCols": rotation.head_cols or 1,
        "kRotaryRun": rotation.run(tile.elements),
        "kSkipsTokens": options.skips_tokens and "cos" in step.slots,
        "kRotatesFirst": options.rotate_first and "cos" in step.slots,
        "kInterleaved": rotation.interleaved,
        "kHalfTables": rotation.has_half_tables,
        "kBackward": problem.backward,
        "kGateFirst": options.gate_first,
        "kNarrowResults": all(ITEMSIZE[dtype] == 2 for dtype in dtypes if dtype),
        "kFromOutput": problem.from_output,
        "kFp8Largest": FP8_LARGEST[options.fp8_dtype] if options.fp8_dtype else 0.0,
        "kPowerOfTwo": options.power_of_two,
        "kScaleFormat": _enumerator("ScaleFormat", options.scale_format),
        "kScaleBlock": options.block_size or 0,
        "kStage": _enumerator("Stage", step.stage),
        "kBlocksPerSm": tile.blocks_per_sm,
        "kStayPacked": tile.stays_packed,
        "kPrefetchToRegisters": tile.prefetches_to_registers,
        "kLooksAhead": tile.looks_ahead,
        "kFirstAxisBits": step.first_axis_bits,
        "kPadsTarget": step.pads_target,
        "kChannelsLast": step.is_channels_last,
        "kChannelsOfGroup": problem["x"].shape[problem.axes[0]] // options.groups if options.groups else 0,
        "kEarlyBlocks": step.early_blocks,
        "kGradients": sum(name.endswith("_partials") for name in step.slots),
        "kBatch": step.tiles.get("ColumnTile", tile).batch,
    }


def _arguments(step: Step, problem: Problem, slots: int) -> tuple[tuple[Integer, ...], bytes]:
    """Args in kernels_cu/tile/operand.cuh, after its addresses."""
    layout, options = step.layout, problem.options
    strides: list[tuple[Integer, ...]] = [(0,) * (len(layout.row_shape) + len(layout.col_shape))] * slots
    for slot, placement, _ in step.slots.values():
        strides[slot] = placement.row_strides + placement.col_strides
    integers = [layout.rows, step.walkers, layout.cols, layout.groups, step.spans, 0]
    integers += [0, *layout.row_shape[1:], *layout.col_shape, *(stride for array in strides for stride in array)]
    divisor = 1 if options.sums_squares else layout.cols
    reals = [problem.eps, options.weight_offset, 1 / divisor if divisor else math.inf, math.sqrt(divisor)]
    real = "d" if problem.accumulator == "float64" else "f"
    return tuple(integers), struct.pack(f"={len(reals)}{real}", *reals)
