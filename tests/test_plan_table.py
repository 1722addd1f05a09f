"""The plans for the benchmark's shapes. No result depends on a tile or a hint, so only this sees one get lost.

After a change that the benchmark has confirmed, `python -m tests.test_plan_table` rewrites the table.
"""

from pathlib import Path

from cupy_rmsnorm._plan.planner import plan

from .backends import H100, H200
from .problems import modulation, problem, rotation

TABLE = Path(__file__).parent / "data" / "plans.txt"
HINTS = ("kLastUse", "kLooksAhead", "kPrefetchToRegisters", "kStayPacked", "kOwnsGroups")

STANDARD = [(1, 4096), (32, 4096), (128, 7168), (448, 1024), (1024, 4096), (4096, 3584), (262144, 128), (32768, 1024)]
STANDARD += [(16384, 2048), (16384, 4096), (8192, 5120), (8192, 7168), (8192, 8192), (4096, 16384), (2048, 32768)]
STANDARD += [(1024, 65536), (8192, 4099)]
BETWEEN_GEMMS = [(2048, 4096), (8192, 2048), (16384, 1024)]
WIDTHS = [(-(-(32 << 20) // cols), cols) for cols in (64, 96, 576, 768, 1152, 2560, 2880, 6144, 12288, 18432)]
FUSED = [(16384, 4096), (8192, 7168), (32, 4096)]


def problems():
    """Each one's name, and the arguments of `problem`."""
    for shape in (*STANDARD, *BETWEEN_GEMMS, *WIDTHS, (4, 1 << 24)):
        yield "plain", {"shape": shape}
    yield "float32", {"shape": (8192, 4096), "dtype": "float32"}
    for operation in ("add", "gate_before", "gate_after", "layer", "fp8"):
        for shape in FUSED:
            yield operation, {"shape": shape, "operation": operation}
    yield "per head", {"shape": (16384, 32, 128), "weight_shape": (32, 128)}
    yield "channels first", {"shape": (32, 256, 64, 64), "axis": 1}
    yield "rotary", rotation((8, 2048, 16, 128))
    for shape in ((2, 4096, 3072), (128, 256, 1152)):
        yield "modulated", modulation(shape)
        yield "gated residual, modulated", modulation(shape, "x_scale", operation="add")


def described(launch):
    variant, constants = launch.variant, dict(launch.variant.constants)
    tiles = [tile for name, tile in variant.types if name.endswith("Tile")]
    hints = [name for name in HINTS if constants[name]]
    return " ".join([variant.kernel, f"{launch.blocks} blocks,", f"{constants['kBlocksPerSm']} per SM", *tiles, *hints])


def lines():
    for name, given in problems():
        for direction in ("forward",) if name == "fp8" else ("forward", "backward"):
            for gpu, limits in (("H100", H100), ("H200", H200)):
                launches = plan(problem(backward=direction == "backward", **given), limits).launches
                yield f"{name} {given['shape']} {direction}, {gpu}: {'; '.join(map(described, launches))}"


def test_the_plans_are_those_that_were_measured():
    assert list(lines()) == TABLE.read_text("utf-8").splitlines()


if __name__ == "__main__":
    TABLE.write_text("\n".join(lines()) + "\n", "utf-8")
