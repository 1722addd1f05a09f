"""The stand-ins and `patch`, against flash-attn, mamba_ssm, fla and Liger themselves, where those are installed.

The sizes and dtypes are those of each library's own tests.
"""

import copy
import gc
import importlib
import inspect
import itertools

import pytest
import torch
from torch import nn

import cupy_rmsnorm.torch as ours

from ..support.fusing import ADD, assert_near, fusions, needs_fusing

pytestmark = pytest.mark.gpu
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FLASH, MAMBA, FLA = "flash_attn.ops.triton.layer_norm", "mamba_ssm.ops.triton.layernorm_gated", "fla.modules.norm"
STAND_INS = {FLASH: ours.flash_attn, MAMBA: ours.mamba, FLA: ours.fla}


def library(name):
    """With one configuration for each Triton kernel, since tuning takes many times as long as a test."""
    module = pytest.importorskip(name)
    tuner = importlib.import_module("triton.runtime.autotuner").Autotuner
    gc.unfreeze()
    for each in gc.get_objects():
        if issubclass(type(each), tuner):
            each.configs = each.configs[len(each.configs) // 2 :][:1]
    return module


def drawn(shape, dtype):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def assert_same(found, wanted, found_leaves, wanted_leaves, most=None):
    found, wanted = (each if isinstance(each, tuple) else (each,) for each in (found, wanted))
    incoming = [torch.randn_like(each) for each in wanted]
    narrowest = max(torch.finfo(each.dtype).eps for each in (*wanted, *wanted_leaves))
    for a, b in zip(found, wanted, strict=True):
        assert_near(a, b, most or max(narrowest / 8, 2e-6))
    gradients = [
        torch.autograd.grad(ys, leaves, incoming) for ys, leaves in ((found, found_leaves), (wanted, wanted_leaves))
    ]
    for a, b in zip(*gradients, strict=True):
        assert_near(a, b, max(2 * narrowest, 2e-5))


_DTYPES = [(F16, F16), (F16, F32), (F32, F32), (BF16, BF16), (BF16, F32)]
_FLAGS = list(itertools.product([False, True], repeat=3))
_FLASH_CASES = [
    (width, *dtypes, (F32, F16, BF16)[number % 3], *_FLAGS[number % 8])
    for number, (width, dtypes) in enumerate(itertools.product([192, 2048, 2560, 3000, 8192], _DTYPES))
]


@pytest.mark.parametrize("case", _FLASH_CASES, ids=str)
def test_flash_attns_function(case):
    width, dtype, total_dtype, weight_dtype, has_residual, is_rms_norm, prenorm = case
    x, weight = drawn((8, 512, width), dtype), drawn(width, weight_dtype)
    bias, residual = (
        None if is_rms_norm else drawn(width, weight_dtype),
        drawn(x.shape, total_dtype) if has_residual else None,
    )
    leaves = [each for each in (x, weight, bias, residual) if each is not None]
    options = {"prenorm": prenorm, "residual_in_fp32": total_dtype == F32, "is_rms_norm": is_rms_norm}
    results = (each.layer_norm_fn(x, weight, bias, residual, **options) for each in (ours.flash_attn, library(FLASH)))
    assert_same(*results, leaves, leaves)


@pytest.mark.parametrize("step", ["rowscale", "parallel", "dropout"])
def test_flash_attns_further_steps(step):
    """We round each step that is a launch of its own. The mask differs, so their reference is given ours."""
    theirs, shape = library(FLASH), (8, 512, 2560)
    given = {
        "x": drawn(shape, BF16),
        "weight": drawn(2560, F32),
        "bias": drawn(2560, F32),
        "residual": drawn(shape, F32),
    }
    if step == "parallel":
        given |= {"x1": drawn(shape, BF16), "weight1": drawn(2560, F32), "bias1": drawn(2560, F32)}
    leaves = list(given.values())
    given |= {"prenorm": True, "zero_centered_weight": True}
    if step == "rowscale":
        given["rowscale"] = torch.randn(shape[:-1], dtype=BF16, device="cuda")
    if step == "dropout":
        *found, mask, _ = ours.flash_attn.layer_norm_fn(**given, dropout_p=0.27, return_dropout_mask=True)
        found, wanted = tuple(found), theirs.layer_norm_ref(**given, dropout_p=0.27, dropout_mask=mask, upcast=True)
    else:
        found, wanted = ours.flash_attn.layer_norm_fn(**given), theirs.layer_norm_fn(**given)
    assert_same(found, wanted, leaves, leaves, most=2**-8)


_MAMBA_CASES = [
    ((2048, 4096)[number % 2], *each)
    for number, each in enumerate(itertools.product([None, "after", "first"], [None, 64], [False, True]))
]


@pytest.mark.parametrize("case", _MAMBA_CASES, ids=str)
def test_mambas_function(case):
    width, gate, group_size, is_rms_norm = case
    x, weight = drawn((16, 1024, width), F16), drawn(width, F32)
    bias, z = drawn(width, F32) if is_rms_norm == bool(group_size) else None, gate and drawn(x.shape, F16)
    leaves = [each for each in (x, weight, bias, z) if each is not None]
    arguments = x, weight, bias, z, 1e-5, group_size, gate != "first", is_rms_norm
    assert_same(*(each.layernorm_fn(*arguments) for each in (ours.mamba, library(MAMBA))), leaves, leaves)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 63, 1, 60), F32), ((1, 65, 2, 513), BF16), ((3, 1024, 4, 128), F32), ((5, 1024, 6, 2048), F16)],
)
def test_flas_l2norm(shape, dtype):
    x = drawn(shape, dtype)
    assert_same(ours.fla.L2Norm()(x), library(FLA).L2Norm()(x), [x], [x])


# The library, the class, its arguments after the width, the input's shape, and how many such tensors a call takes.
_MODULES = [
    (FLASH, "RMSNorm", {"zero_centered_weight": True}, (8, 512, 192), 2),
    (MAMBA, "RMSNorm", {"group_size": 64, "norm_before_gate": False}, (2, 512, 2048), 2),
    (MAMBA, "LayerNorm", {}, (2, 512, 2048), 2),
    (FLA, "RMSNorm", {}, (2, 2, 512, 128), 2),
    (FLA, "LayerNorm", {"bias": True}, (2, 2, 50, 50), 1),
    (FLA, "RMSNormGated", {}, (2, 2, 512, 128), 2),
    (FLA, "LayerNormGated", {"group_size": 64}, (2, 2, 512, 128), 2),
    (FLA, "FusedLayerNormGated", {"elementwise_affine": False, "activation": "silu"}, (2, 2, 1, 64), 2),
    (FLA, "FusedLayerNormGated", {"bias": True, "activation": "silu"}, (2, 2, 512, 128), 2),
    (FLA, "FusedLayerNormGated", {"activation": "sigmoid"}, (2, 2, 2048, 1200), 2),
    (FLA, "FusedRMSNormGated", {"eps": 0}, (2, 2, 2048, 1200), 2),
    (FLA, "FusedRMSNormGated", {"activation": "sigmoid"}, (2, 2, 50, 50), 3),
]


def with_random_parameters(module, dtype):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module.to("cuda", dtype)


def parameters_of(function):
    return [(name, each.default) for name, each in inspect.signature(function).parameters.items()]


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("case", _MODULES, ids=str)
def test_a_module_has_their_arguments_and_results_and_patch_takes_theirs(case, dtype, caplog):
    home, name, options, shape, count = case
    kind, stand_in = getattr(library(home), name), getattr(STAND_INS[home], name)
    assert parameters_of(stand_in) == parameters_of(kind)
    assert parameters_of(stand_in.forward) == parameters_of(kind.forward)
    theirs = with_random_parameters(kind(shape[-1], **options), dtype)
    module, patched = stand_in(shape[-1], **options, device="cuda", dtype=dtype), copy.deepcopy(theirs)
    module.load_state_dict(theirs.state_dict())
    assert ours.patch(patched, layer_norms=True).patched
    inputs = [drawn(shape, dtype) for _ in range(count)]
    assert_same(module(*inputs), theirs(*inputs), [*inputs, *module.parameters()], [*inputs, *theirs.parameters()])
    assert torch.equal(patched(*inputs), module(*inputs)) and "keeps its own kernels" not in caplog.text


@pytest.mark.parametrize("name", ["layer_norm_fn", "rms_norm_fn", "layernorm_fn", "rmsnorm_fn"])
def test_a_function_has_their_arguments(name):
    home = FLASH if "_norm" in name else MAMBA
    assert parameters_of(getattr(STAND_INS[home], name)) == parameters_of(getattr(library(home), name))


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.norm, self.linear = kind(256), nn.Linear(256, 256)

    def forward(self, x):
        return self.norm(x + self.linear(x))


@needs_fusing
@pytest.mark.parametrize(
    ("home", "name"),
    [
        (FLASH, "RMSNorm"),
        ("mamba_ssm.ops.triton.layer_norm", "RMSNorm"),
        (MAMBA, "RMSNorm"),
        (FLA, "RMSNorm"),
        ("liger_kernel.transformers.rms_norm", "LigerRMSNorm"),
        ("liger_kernel.transformers.rms_norm", "LigerRMSNormForGemma"),
        ("liger_kernel.transformers.layer_norm", "LigerLayerNorm"),
    ],
)
def test_their_blocks_fuse(home, name, caplog):
    kind = getattr(library(home), name)
    stock = nn.Sequential(Block(kind), Block(kind)).to("cuda", BF16)
    report, x = ours.patch(fused := copy.deepcopy(stock), fuse="always"), drawn((4, 64, 256), BF16)
    found, wanted = fused(x), stock(x)
    assert_near(found, wanted, 0.004)
    assert_near(*(torch.autograd.grad(y, x, x.detach().cos())[0] for y in (found, wanted)), 0.03)
    assert fusions(report)[ADD] == 1 and report.share_fused == 1, f"{report}\n{caplog.text}"
