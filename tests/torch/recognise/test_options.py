"""The norms that patch takes on request: LayerNorms, channels-first ones and inexact ones."""

import copy
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours

from ...support.fusing import assert_near
from ...support.models import timm

BF16, F32 = torch.bfloat16, torch.float32


class WrittenOut(nn.LayerNorm):
    """Over the channels, in float32."""

    def forward(self, x):
        wide = x.float()
        mean = wide.mean(1, keepdim=True)
        xhat = (wide - mean) / torch.sqrt((wide - mean).pow(2).mean(1, keepdim=True) + self.eps)
        return (self.weight[:, None, None] * xhat + self.bias[:, None, None]).to(x.dtype)


class AllIn16Bits(nn.RMSNorm):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


def of_diffusers(path, *arguments, **keywords):
    module, _, name = path.rpartition(".")
    return lambda: getattr(pytest.importorskip(f"diffusers.models.{module}"), name)(*arguments, **keywords)


TOKENS, IMAGES, VIDEO = (2, 5, 24), (2, 24, 3, 4), (2, 24, 2, 3, 4)
LAYER_NORMS, INEXACT = {"layer_norms": True}, {"exact": False}
MODULES = {
    "LayerNorm": (lambda: nn.LayerNorm(24), TOKENS, LAYER_NORMS),
    "in float32": (of_diffusers("normalization.FP32LayerNorm", 24, elementwise_affine=False), TOKENS, LAYER_NORMS),
    "LayerNorm2d": (lambda: timm().layers.LayerNorm2d(24), IMAGES, LAYER_NORMS),
    "written out": (lambda: WrittenOut(24), IMAGES, LAYER_NORMS),
    "all in 16 bits": (lambda: AllIn16Bits(24), TOKENS, INEXACT),
}


def is_on_kernels(y):
    return y.grad_fn.name() == "CupyNormBackward"


def with_random_parameters(module, device):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module.to(device)


@pytest.mark.parametrize("name", MODULES)
def test_a_norm_is_taken_on_request_and_the_report_says_so(kernel_device, name):
    make, shape, options = MODULES[name]
    stock = with_random_parameters(make(), kernel_device)
    module, ((option, setting),) = copy.deepcopy(stock), options.items()
    assert f"{option}={setting} would take it" in ours.patch(module).left[0].note and type(module) is type(stock)
    assert ("inexact" in ours.patch(module, **options).patched[0].note) == (options is INEXACT)
    module = pickle.loads(pickle.dumps(module))
    for dtype, tolerance in (F32, 1e-5), (BF16, 0.02 if options is INEXACT else 2**-8):
        x = torch.randn(shape[::-1], device=kernel_device, dtype=dtype).permute(*range(len(shape))[::-1])
        x[0] = 0
        found, wanted = (each.to(dtype)(x.requires_grad_()) for each in (module, stock))
        assert is_on_kernels(found) and (
            options is INEXACT or name == "written out" or found.stride() == wanted.stride()
        )
        close(found, wanted, rtol=tolerance, atol=tolerance)
        if dtype == F32:
            close(*(torch.autograd.grad(y[1].sin().sum(), x)[0] for y in (found, wanted)), rtol=1e-3, atol=1e-4)


class GatedIn16Bits(nn.RMSNorm):
    """As Mamba's reference code, whose product is rounded before the norm."""

    def forward(self, x, z):
        wide = (x * F.silu(z)).float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5) * self.weight).to(x.dtype)


class GatedAndCentred(nn.LayerNorm):
    def forward(self, x, z):
        norm = F.layer_norm(x.float(), (24,), self.weight.float(), self.bias.float(), self.eps)
        return (norm * torch.sigmoid(z.float())).to(x.dtype)


class NormalizesIn16Bits(nn.Module):
    """As the authors of Wan wrote it."""

    def __init__(self):
        super().__init__()
        self.scale, self.gamma = 24**0.5, nn.Parameter(torch.ones(24, 1, 1, 1))

    def forward(self, x):
        return F.normalize(x, dim=1) * self.scale * self.gamma + 0.0


def of_a_vae(path, **keywords):
    return of_diffusers(f"autoencoders.autoencoder_kl_{path}", 24, **keywords)


WITH_MORE_ROUNDINGS = {
    "Wan's VAE": (of_a_vae("wan.WanRMS_norm", images=False), [VIDEO]),
    "Qwen-Image's, with a bias": (of_a_vae("qwenimage.QwenImageRMS_norm", bias=True), [IMAGES]),
    "HunyuanVideo's": (of_a_vae("hunyuanvideo15.HunyuanVideo15RMS_norm", images=False), [VIDEO]),
    "F.normalize in 16 bits": (NormalizesIn16Bits, [VIDEO]),
    "a gate in 16 bits": (lambda: GatedIn16Bits(24), [TOKENS, TOKENS]),
    "a centred norm with a gate": (lambda: GatedAndCentred(24), [TOKENS, TOKENS]),
}


@pytest.mark.parametrize("name", WITH_MORE_ROUNDINGS)
@pytest.mark.parametrize("memory_efficient", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_norm_that_rounds_further_steps_is_taken_with_its_own_bits(kernel_device, name, memory_efficient):
    make, shapes = WITH_MORE_ROUNDINGS[name]
    stock = with_random_parameters(make(), kernel_device).to(BF16)
    report = ours.patch(module := copy.deepcopy(stock), layer_norms=True, memory_efficient=memory_efficient)
    assert "inexact" not in report.patched[0].note
    inputs = [torch.randn(shape, device=kernel_device, dtype=BF16) for shape in shapes]
    inputs[0][0] *= 1e-14  # below F.normalize's least length
    leaves = [each.requires_grad_() for each in inputs]
    found, wanted = module(*inputs), stock(*inputs)
    assert is_on_kernels(found) and (found != wanted).float().mean() < 0.005
    dy = torch.randn_like(wanted)
    gradients = [
        torch.autograd.grad(y, [*leaves, *each.parameters()], dy) for y, each in ((found, module), (wanted, stock))
    ]
    for a, b in zip(*gradients, strict=True):
        for part in (0, 1) if a.shape == found.shape else (slice(None),):
            assert_near(a[part], b[part], 0.02)


def test_a_channels_first_norm_keeps_its_own_16_bit_roundings_unless_asked(kernel_device):
    stock = with_random_parameters(timm().layers.RmsNorm2d(24), kernel_device)
    module, x = copy.deepcopy(stock), torch.randn(IMAGES, device=kernel_device)
    assert "exact=False would take" in ours.patch(module).patched[0].note and is_on_kernels(module(x))
    close(module(x), stock(x))
    close(module.to(BF16)(x.to(BF16)), stock.to(BF16)(x.to(BF16)), rtol=0, atol=0)
    ours.patch(module, exact=False)
    assert is_on_kernels(module(x.to(BF16)))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_layer_norm_returns_float32_under_cudas_autocast(kernel_device, dtype):
    stock = with_random_parameters(nn.LayerNorm(24, dtype=dtype), kernel_device)
    ours.patch(module := copy.deepcopy(stock), layer_norms=True)
    x = torch.randn(TOKENS, device=kernel_device, dtype=BF16)
    wanted = F.layer_norm(x.float(), (24,), stock.weight.float(), stock.bias.float())
    torch.set_autocast_enabled("cuda", True)  # the context manager would turn itself off without a GPU
    try:
        found, wanted = module(x), stock(x) if x.is_cuda else wanted
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert is_on_kernels(found)
    close(found, wanted)


def test_a_pipeline_and_bad_arguments():
    parts = {name: nn.Sequential(nn.RMSNorm(8, 1e-6)) for name in ("transformer", "vae")}
    pipeline = types.SimpleNamespace(components=parts | {"scheduler": object(), "absent": None})
    report = ours.patch(pipeline, exclude="vae")
    assert ([e.name for e in report.patched], [e.name for e in report.left]) == (["transformer.0"], ["vae.0"])
    for options, error in ({"exclude": [parts["vae"]]}, TypeError), ({"exact": "no"}, ValueError):
        with pytest.raises(error, match=next(iter(options))):
            ours.patch(pipeline, **options)
    assert type(parts["transformer"][0]) is not nn.RMSNorm
    ours.unpatch(pipeline)
    assert type(parts["transformer"][0]) is nn.RMSNorm
