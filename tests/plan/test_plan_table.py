"""The plans for the benchmark's shapes. No result depends on a tile or a hint, so only this sees one get lost.

After a change that the benchmark has confirmed, `python -m tests.plan.test_plan_table` rewrites the table.
"""

from pathlib import Path

from bench.harness import workloads
from bench.sections import context, groups, projections
from cupy_rmsnorm._plan.planner import plan
from cupy_rmsnorm._plan.projection import plan_projection

from ..support.backends import H100, H200
from ..support.problems import modulation, problem, projections_of_a_decoder, rotation

TABLE = Path(__file__).parents[1] / "data" / "plans.txt"
HINTS = ("kLastUse", "kLooksAhead", "kPrefetchToRegisters", "kStayPacked", "kOwnsGroups", "kClaimsRegisters")


def problems():
    """Each one's name, and the arguments of `problem`."""
    shapes = [each.shape for each in workloads.STANDARD if each.dtype == workloads.BF16]
    shapes += [*context.SHAPES, *(each.shape for each in workloads.WIDTHS), (4, 1 << 24)]
    for shape in dict.fromkeys(shapes):
        yield "plain", {"shape": shape}
    yield "float32", {"shape": (8192, 4096), "dtype": "float32"}
    for operation in ("add", "gate_before", "gate_after", "layer", "fp8"):
        for shape in workloads.FUSION_SHAPES:
            yield operation, {"shape": shape, "operation": operation}
    yield "per head", {"shape": (16384, 32, 128), "weight_shape": (32, 128)}
    yield "channels first", {"shape": (32, 256, 64, 64), "axis": 1}
    yield "rotary", rotation((8, 2048, 16, 128))
    for shape in ((2, 4096, 3072), (128, 256, 1152)):
        yield "modulated", modulation(shape)
        yield "gated residual, modulated", modulation(shape, "x_scale", operation="add")
    for scale_format in ("e8m0", "e8m0_tiled"):
        for shape in dict.fromkeys(each.shape for each in workloads.MXFP8):
            yield scale_format, {"shape": shape, "operation": "fp8", "block_size": 32, "scale_format": scale_format}
    for shape in groups.SHAPES:
        options = {"operation": "layer", "groups": groups.GROUPS, "post_activation": "silu"}
        yield "GroupNorm", {"shape": shape, "axis": 1, **options}
        yield "GroupNorm, channels last", {"shape": (shape[0], *shape[2:], shape[1]), **options}
    yield "layer", {"shape": groups.WIDE_SHAPE, "operation": "layer"}


def described(launch):
    variant, constants = launch.variant, dict(launch.variant.constants)
    tiles = [tile for name, tile in variant.types if name.endswith("Tile")]
    hints = [name for name in HINTS if constants.get(name)]
    return " ".join([variant.kernel, f"{launch.blocks} blocks,", f"{constants['kBlocksPerSm']} per SM", *tiles, *hints])


def lines():
    for name, given in problems():
        for direction in ("forward",) if given.get("operation") == "fp8" else ("forward", "backward"):
            for gpu, limits in (("H100", H100), ("H200", H200)):
                launches = plan(problem(backward=direction == "backward", **given), limits).launches
                yield f"{name} {given['shape']} {direction}, {gpu}: {'; '.join(map(described, launches))}"
    for name, sizes in projections.SIZES.items():
        for part, each in projections_of_a_decoder(*sizes):
            launch = plan_projection(each, H200)
            yield f"{part} {name}, H200: {described(launch) if launch else 'not in one launch'}"


def test_the_plans_are_the_committed_ones():
    assert list(lines()) == TABLE.read_text("utf-8").splitlines()


if __name__ == "__main__":
    TABLE.write_text("\n".join(lines()) + "\n", "utf-8")
