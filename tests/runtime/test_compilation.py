"""Every kernel compiles under NVRTC for every architecture, and the fused ones do not spill. No GPU is needed."""

import dataclasses
import re

import pytest
import torch

from cupy_rmsnorm._plan.planner import plan
from cupy_rmsnorm._plan.projection import plan_projection
from cupy_rmsnorm._plan.source import KERNELS
from cupy_rmsnorm.torch._dispatch.activation import Activation
from cupy_rmsnorm.torch._mlp._delayed import Amaxes
from cupy_rmsnorm.torch._mlp._fp8_activation import quantized_backward
from cupy_rmsnorm.torch._mlp._magnitudes import largest_of_parts
from cupy_rmsnorm.torch._mlp._quantize import Forms, quantize
from cupy_rmsnorm.torch._mlp._recipes import DelayedScaling

from ..support import cached_heads
from ..support.backends import H100, H200, LIMITS
from ..support.nvrtc import VERSION, compile_variant
from ..support.oracle import OPERATIONS
from ..support.problems import modulation, problem, projection, projections_of_a_decoder, rotation

GPUS = {
    75: dataclasses.replace(H100, **LIMITS["sm75"]),
    80: dataclasses.replace(H100, arch=80, cluster_sms=(), dependent_launch=False),
    90: H100,
    120: dataclasses.replace(H100, arch=120, threads_per_sm=1536),
}


@pytest.mark.parametrize("arch", GPUS)
@pytest.mark.parametrize("share", ["its own quarter", pytest.param("the rest", marks=pytest.mark.thorough)])
def test_every_kernel_compiles(arch, share, recorder):
    if arch == 120 and VERSION < (12, 8):
        pytest.skip("sm_120 needs NVRTC 12.8")
    recorder.limits, hidden = GPUS[arch], torch.ones(16, 32, dtype=torch.bfloat16)
    activation = Activation.named("geglu", None)
    activation.backward([hidden], activation.forward(hidden))
    activation.quantized(hidden, one := torch.ones(()))
    quantized_backward(activation, hidden, hidden[:, :16], [one, one], torch.float8_e5m2, [True] * 3)
    largest_of_parts(hidden)
    Amaxes(4, hidden.device).advance(DelayedScaling(), [])
    for how in ("current", "delayed", "strips", "squares", "mx"):
        quantize(hidden, torch.float8_e5m2, Forms(True, True), how, one)
    for each in (
        problem((4096, 32768)),
        problem((4096, 16384), True),
        problem((8, 4099), False, "fp8", "float16"),
        problem((8, 4096), False, "fp8", block_size=32, scale_format="e8m0_tiled"),
        problem((8, 4099), True, "gate_after", "float64"),
        problem((8, 4096), True, "gate_before"),
        problem((64, 1 << 20), False, "layer"),
        problem((1 << 22, 2), axis=0),
        problem((2, 64, 999), False, "layer", axis=1, groups=4),
        problem((2, 999, 64), True, "layer", groups=4, post_activation="silu"),
        problem((4096, 4, 150), True, "layer", weight_shape=(4096, 1, 150)),
        problem((64, 1 << 20), True, "add", "float32"),
        problem(**rotation((64, 16, 72), "float16", dtype="float16", stepwise=True)),
        problem(**modulation((2, 4096, 3072), "x_scale"), operation="add", backward=True),
    ):
        recorder.compiled.update(launch.variant for launch in plan(each, GPUS[arch]).launches)
    for each in (
        projection(1, 1024, (2048, 1024, 1024)),
        projection(16, 331, (96, 96), "float16", "gelu"),
        projection(9, 4096, (1024,), has_norm=False),
        projection(3, 520, (7,), "float32"),
    ):
        recorder.compiled.add(plan_projection(each, GPUS[arch]).variant)
    cached_heads.call("cpu")
    variants = recorder.compiled
    assert {variant.kernel for variant in variants} == {path.stem for path in KERNELS.glob("*/*.cu")}
    for number, variant in enumerate(sorted(variants, key=repr)):
        if (number % len(GPUS) == list(GPUS).index(arch)) == (share == "the rest"):
            continue
        compiled = compile_variant(variant, arch)
        assert compiled.registers > 0 and compiled.shared_bytes <= 48 << 10
        assert "ld.global.nc" not in compiled.ptx, "it could be hoisted above the wait for the previous kernel"


WIDTHS = (64, 96, 128, 576, 768, 1024, 1152, 1536, 2048, 2560, 2880, 3072, 3584, 4096, 4099, 5120, 6144, 7168, 8192)
SPILL_CASES = [
    *({"shape": (8192, cols)} for cols in (*WIDTHS, 12288, 16384, 18432, 32768, 65536)),
    *({"shape": shape} for shape in ((1, 4096), (32, 4096), (128, 7168), (448, 1024))),
    *({"shape": (8192, 4096), "dtype": dtype} for dtype in ("float16", "float32")),
    *(
        {"shape": shape, "operation": name}
        for name in (*OPERATIONS[1:], "fp8")
        for shape in ((8192, 4096), (8192, 7168))
    ),
    *({"shape": (1 << 18, cols)} for cols in (33, 150, 1025)),
    {"shape": (8192, 32, 128), "weight_shape": (32, 128)},
    {"shape": (32, 256, 4096), "axis": 1},
    {"shape": (8192, 1024), "rounding": "before_weight"},
    {"shape": (8192, 7168), "operation": "fp8", "block_size": 32, "scale_format": "e8m0_tiled"},
    rotation((8, 2048, 16, 128), rounding="before_weight", stepwise=True),
    rotation((1, 4608, 24, 128), "float32", interleaved=True, stepwise=True),
    modulation((128, 256, 1152), stepwise=True),
    modulation((2, 4096, 3072), "x_scale", operation="add", stepwise=True),
    {"shape": (1, 96, 399360), "axis": 1, "post_activation": "silu"},
    {"shape": (1, 96, 399360), "axis": 1, "post_activation": "silu", "clamp": True, "rounds_unit_vector": True},
    {"shape": (8192, 4096), "operation": "add", "keeps_total_wide": True},
    {"shape": (1 << 18, 128), "sums_squares": True, "clamp": True},
]


@pytest.mark.parametrize(
    "case", SPILL_CASES, ids=lambda case: str({**case, "neighbours": [*case.get("neighbours", ())]})
)
@pytest.mark.sampled(9)
def test_fused_kernels_do_not_spill_or_flush_on_sm_90(case):
    spilled_bytes = 0
    problems = [
        problem(**case, backward=backward) for backward in (False, True)[: 1 + (case.get("operation") != "fp8")]
    ]
    for variant in {plan(each, gpu).launches[0].variant for each in problems for gpu in (H100, H200)}:
        compiled = compile_variant(variant, 90)
        assert variant.kernel.startswith(("fused", "short"))
        assert not re.search(r"\b(add|sub|mul|fma|div|cvt)\S*\.ftz", compiled.ptx)
        spilled_bytes += compiled.spilled_bytes
    if VERSION == (12, 4) and 0 < spilled_bytes <= 12:
        pytest.xfail("NVRTC 12.4, which torch 2.6 brings, spills a few bytes")
    assert spilled_bytes == 0


@pytest.mark.parametrize("widths", [(1024, 3072), (1152, 6912), (4096, 14336)], ids=str)
@pytest.mark.parametrize("rows", [1, 2, 4, 8, 16])
@pytest.mark.sampled(13)
def test_a_decoders_projections_get_their_registers_and_do_not_spill(rows, widths):
    launches = {name: plan_projection(each, H200) for name, each in projections_of_a_decoder(rows, *widths)}
    variants = [launch.variant for launch in launches.values() if launch]
    assert len(variants) >= 3
    for variant in variants:
        compiled = compile_variant(variant, 90)
        assert not compiled.spilled_bytes
        assert compiled.registers > 88 or not dict(variant.constants)["kClaimsRegisters"]
