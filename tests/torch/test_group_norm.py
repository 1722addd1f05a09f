"""GroupNorm in torch: the function, the module, `patch`, and the blocks of UNets and VAEs."""

import copy
import functools
import io

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours

from ..support.backends import CAPTURE_MODE
from ..support.fusing import BF16, assert_near, fusions, needs_fusing, uneven
from ..support.fusing import results as model_results
from ..support.torch_operations import needs_torchscript, results

LAST = torch.channels_last
LAYOUT = "the layout of the convolution after it"


def tensors(device, dtype=torch.float64, layout=torch.contiguous_format):
    x = torch.randn(2, 6, 3, 4, dtype=dtype, device=device).contiguous(memory_format=layout)
    return [each.requires_grad_() for each in (x, *torch.randn(2, 6, dtype=dtype, device=device))]


def with_silu(x, weight, bias):
    return ours.group_norm(x, 3, weight, bias, post_activation="silu")


def written_out(x, weight, bias):
    rows = x.reshape(len(x), 3, -1)
    xhat = (rows - rows.mean(-1, keepdim=True)) * torch.rsqrt(rows.var(-1, False, True) + 1e-5)
    return F.silu(xhat.view(x.shape) * weight[:, None, None] + bias[:, None, None])


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST], ids=["first", "last"])
def test_values_layout_and_derivatives(device, layout):
    given = tensors(device, layout=layout)
    close(results(with_silu, given), results(written_out, given))
    assert with_silu(*given).is_contiguous(memory_format=layout)
    assert gradcheck(with_silu, given, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(with_silu, given, check_fwd_over_rev=True, fast_mode=True)


def test_vmap_over_inputs_and_over_weights(device):
    x, weight, bias = tensors(device)
    xs, weights = torch.stack([x, x.sin()], 2), torch.stack([weight, bias])

    def mapped(function):
        gradients = func.grad(lambda *given: function(*given).sin().sum(), (0, 1, 2))
        return func.vmap(gradients, (2, None, None))(xs, weight, bias), func.vmap(function, (None, 0, None))(
            x, weights, bias
        )

    close(mapped(with_silu), mapped(written_out))


@pytest.mark.parametrize("options", [{}, {"affine": False}, {"post_activation": "silu"}], ids=str)
def test_the_module_is_torchs(device, options):
    theirs = uneven(nn.GroupNorm(3, 6, 1e-3, options.get("affine", True)), device, torch.float64)
    module = ours.GroupNorm(3, 6, 1e-3, device=device, dtype=torch.float64, **options)
    module.load_state_dict(theirs.state_dict())
    torch.save(module, file := io.BytesIO())
    x, after = tensors(device)[0], F.silu if "post_activation" in options else lambda y: y
    close(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), after(theirs(x)))
    assert isinstance(module, nn.GroupNorm) and ("silu" in repr(module)) == ("post_activation" in options)


@needs_torchscript
def test_torchscript():
    module, x = ours.GroupNorm(3, 6, post_activation="silu"), torch.randn(2, 6, 5)
    close(torch.jit.script(module)(x), module(x))


def test_refusals(device):
    x, weight, _ = tensors(device)
    with pytest.raises(ValueError, match="num_groups is 4; it must divide the 6 channels of input"):
        ours.group_norm(x, 4)
    with pytest.raises(ValueError, match=r"weight has shape \(5,\)"):
        ours.group_norm(x, 3, weight[:5])
    with pytest.raises(ValueError, match="fewer than two axes"):
        ours.group_norm(weight, 3)
    with pytest.raises(ValueError, match=r"\(9,\); it must be the sizes from axis 1"):
        ours.GroupNorm(3, 9, device=device)(x)


def test_a_full_graph_and_an_export_on_changing_sizes(kernel_device):
    module = uneven(ours.GroupNorm(3, 6, post_activation="silu"), kernel_device, torch.float64)
    backend = "inductor" if kernel_device == "cuda" else "aot_eager"
    compiled, x = torch.compile(module, backend=backend, fullgraph=True, dynamic=True), tensors(kernel_device)[0]
    sizes = {2: torch.export.Dim("height"), 3: torch.export.Dim("width")}
    program = torch.export.export(module, (x.detach(),), dynamic_shapes=(sizes,))
    standalone = program.run_decompositions(ours.decompositions())
    assert "cupy_rmsnorm" in program.graph_module.code and "cupy_rmsnorm" not in standalone.graph_module.code
    for each in (x, torch.cat([x, x.sin()], 3).detach().requires_grad_()):
        close(results(compiled, [each]), results(module, [each]))
        close([program.module()(each), standalone.module()(each)], [module(each)] * 2)


@pytest.mark.gpu
def test_graph_capture():
    given = tensors("cuda", torch.float32, LAST)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        results(with_silu, given)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream, capture_error_mode=CAPTURE_MODE):
            found = results(with_silu, given)
        given[0].data.normal_()
        graph.replay()
        close(found, results(with_silu, given), rtol=0, atol=0)


class InFloat32(nn.GroupNorm):
    def forward(self, x):
        return F.group_norm(x.float(), self.num_groups, self.weight.float(), self.bias.float(), self.eps).type(x.dtype)


class ThroughSuper(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x.float()).type(x.dtype)


class Clamped(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x).clamp(max=100)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (nn.GroupNorm, BF16),
        (functools.partial(nn.GroupNorm, affine=False), BF16),
        (InFloat32, BF16),
        (ThroughSuper, torch.float32),
    ],
    ids=["plain", "no weight", "in float32", "through super"],
)
def test_patch(kernel_device, make, dtype):
    stock = uneven(make(4, 16), kernel_device, dtype)
    model, exact = copy.deepcopy(stock), copy.deepcopy(stock).float()
    assert "it is a GroupNorm; layer_norms=True would take it" in str(ours.patch(model))
    assert "GroupNorm" in ours.patch(model, layer_norms=True).patched[0].note
    for layout in (torch.contiguous_format, LAST):
        x = torch.randn(2, 16, 5, 8, dtype=BF16, device=kernel_device).contiguous(memory_format=layout).requires_grad_()
        y = model(x)
        assert "CupyNorm" in y.grad_fn.name() and y.is_contiguous() and y.dtype == stock(x).dtype
        assert kernel_device == "cpu" or y.stride() == stock(x).stride()
        assert_near(y.float(), exact(x.float()), 0.003)
    if kernel_device == "cuda":
        with torch.autocast("cuda", BF16):
            close(model(x), stock(x))


def test_a_subclass_that_does_more_is_left(kernel_device):
    assert "runs clamp" in ours.patch(Clamped(4, 16).to(kernel_device), layer_norms=True).left[0].note


def _vae():
    sizes = {"block_out_channels": (16, 16), "norm_num_groups": 4, "sample_size": 16, "layers_per_block": 1}
    kinds = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return pytest.importorskip("diffusers").AutoencoderKL(**sizes, **kinds)


def _unet():
    kinds = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    return pytest.importorskip("diffusers").UNet2DModel(
        in_channels=4, block_out_channels=(16, 16), norm_num_groups=4, add_attention=False, **kinds
    )


def _image(model, height, width):
    like = next(model.parameters())
    return torch.randn(2, 4, height, width, generator=torch.Generator().manual_seed(1)).to(like)


@needs_fusing
@pytest.mark.parametrize("layout", [torch.contiguous_format, pytest.param(LAST, marks=pytest.mark.thorough)], ids=str)
def test_a_vae_on_changing_sizes_and_by_tiles(kernel_device, graphs, layout):
    stock = uneven(_vae(), kernel_device, torch.float32).to(memory_format=layout)
    report = ours.patch(fused := copy.deepcopy(stock), fuse="always")
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for height, width in ((4, 8), (8, 4), (6, 8), (12, 16)):
            for model in (fused, stock) if height > 8 else ():
                model.enable_tiling()
            close(
                *(model.decode(_image(model, height, width)).sample for model in (fused, stock)), rtol=1e-3, atol=1e-3
            )
    assert fusions(report)["SiLU"] == 2 and len(graphs) <= 8, str(report)
    assert not report.log.calls_by_class["ResnetBlock2D"].unfused
    assert (LAYOUT in fusions(report)) == (layout is LAST)


@needs_fusing
@pytest.mark.thorough
def test_a_unet_trains(kernel_device):
    stock = uneven(_unet(), kernel_device, torch.float32)
    report = ours.patch(fused := copy.deepcopy(stock), fuse="always")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found, wanted = (
            model_results(each, lambda model: model(_image(model, 8, 8), 3).sample) for each in (fused, stock)
        )
    for part in (slice(1), slice(1, None)):
        assert_near(*(torch.cat([each.flatten() for each in results[part]]) for results in (found, wanted)), 1e-4)
    assert fusions(report)["SiLU"] == 2 and report.share_fused == 1, str(report)
