"""The stand-ins for flash-attn, mamba_ssm and fla, against their formulas in float64."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours
from cupy_rmsnorm.torch import fla, flash_attn, mamba

from ..support.fusing import assert_near

BF16, F32, WIDTH = torch.bfloat16, torch.float32, 48
SHAPE = (2, 5, WIDTH)


def norm(x, weight=None, bias=None, centered=False, eps=1e-5):
    x = x - x.mean(-1, keepdim=True) if centered else x
    y = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def drawn(device, *shapes, dtype=F32):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def assert_as_formula(found, formula, leaves, most=1e-5):
    """Each result and each gradient. `formula` takes the leaves in float64."""
    wide = [each.detach().double().requires_grad_() for each in leaves]
    found, wanted = (each if isinstance(each, tuple) else (each,) for each in (found, formula(*wide)))
    incoming = [torch.randn_like(each) for each in found]
    found = (*found, *torch.autograd.grad(found, leaves, incoming))
    wanted = (*wanted, *torch.autograd.grad(wanted, wide, [each.double() for each in incoming]))
    for a, b in zip(found, wanted, strict=True):
        assert_near(a.double(), b, most)


def with_random_parameters(module, device):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module.to(device)


# ---- flash-attn.


def test_every_step_of_the_triton_form(device):
    leaves = x, x1, residual, weight, bias, weight1, bias1 = drawn(device, *[SHAPE] * 3, *[WIDTH] * 4)
    *found, mask, mask1 = flash_attn.layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, 1e-5, 0.25, prenorm=True, zero_centered_weight=True,
        return_dropout_mask=True,
    )  # fmt: skip
    assert mask.dtype == torch.bool and 0.6 < mask.float().mean() < 0.9 and not torch.equal(mask, mask1)

    def formula(x, x1, residual, weight, bias, weight1, bias1):
        total = (x * mask + x1 * mask1) / 0.75 + residual
        return norm(total, 1 + weight, bias, centered=True), norm(total, 1 + weight1, bias1, centered=True), total

    assert_as_formula(tuple(found), formula, leaves)


@pytest.mark.parametrize("x1_dtype", [torch.bfloat16, torch.float32])
def test_a_second_input_is_added_in_float32(device, x1_dtype):
    x, x1, residual, weight = (each.detach() for each in drawn(device, *[SHAPE] * 3, WIDTH))
    leaves = x, x1, residual = [each.requires_grad_() for each in (x.bfloat16(), x1.to(x1_dtype), residual)]
    y, total = flash_attn.rms_norm_fn(x, weight, None, residual, x1, prenorm=True)
    wanted = x.float() + x1 + residual
    torch.testing.assert_close(total, wanted)
    wanted_y, dy = norm(wanted, weight), torch.randn_like(y)
    torch.testing.assert_close(y, wanted_y.bfloat16())
    torch.testing.assert_close(torch.autograd.grad(y, leaves, dy), torch.autograd.grad(wanted_y, leaves, dy.float()))


def test_a_second_input_has_tangents_and_second_derivatives(device):
    leaves = [each.detach().double().requires_grad_() for each in drawn(device, *[(2, 8)] * 3, 8)]

    def call(x, x1, residual, weight):
        return flash_attn.rms_norm_fn(x, weight, None, residual, x1, prenorm=True)

    assert torch.autograd.gradcheck(call, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)


@pytest.mark.parametrize("has_residual", [False, True])
def test_every_step_of_the_cuda_form(device, has_residual):
    leaves = x, weight, layerscale, *residual = drawn(device, SHAPE, WIDTH, WIDTH, *[SHAPE] * has_residual)
    rowscale = torch.rand(SHAPE[:-1]).to(device)
    y, total, mask = flash_attn.dropout_add_rms_norm(
        x, *residual or [None], weight, None, 0.25, 1e-5, rowscale, layerscale, prenorm=True, return_dropout_mask=True
    )
    assert mask.dtype == torch.uint8

    def formula(x, weight, layerscale, residual=0):
        total = x * rowscale[..., None] * mask / 0.75 * layerscale + residual
        return norm(total, weight), total

    assert_as_formula((y, total), formula, leaves)


def test_which_results_each_form_returns():
    x, weight = torch.randn(SHAPE), torch.ones(WIDTH)
    assert flash_attn.rms_norm_fn(x, weight, None, prenorm=True)[1] is x
    assert flash_attn.rms_norm_fn(x, weight, None, return_dropout_mask=True)[1:] == (None, None)
    assert len(flash_attn.rms_norm_fn(x, weight, None, weight1=weight)) == 2
    parallel = flash_attn.dropout_add_layer_norm_parallel_residual
    y, second, total, *masks = parallel(x, x, None, weight, None, None, None, 0.0, 1e-5, True, False, True)
    assert second is None and [(each.dtype, each.all()) for each in masks] == [(torch.uint8, True)] * 2
    close((y, total), (norm(2 * x, centered=True), 2 * x))
    rms = flash_attn.dropout_add_rms_norm_parallel_residual(x, None, x, weight, None, 2 * weight, None, 0.0, 1e-5)
    close(rms, (norm(2 * x), 2 * norm(2 * x)))
    close(flash_attn.layer_norm(x, weight, weight, 1e-5), norm(x, centered=True) + 1)
    close(flash_attn.rms_norm(x, weight, 1e-5), norm(x))


@pytest.mark.parametrize(("residual_dtype", "in_fp32", "expected"), [(None, True, F32), (BF16, True, BF16)])
def test_the_totals_dtype(device, residual_dtype, in_fp32, expected):
    (x,) = drawn(device, SHAPE, dtype=BF16)
    residual = residual_dtype and torch.zeros_like(x, dtype=residual_dtype)
    y, total = flash_attn.RMSNorm(WIDTH, device=device)(x, residual, prenorm=True, residual_in_fp32=in_fp32)
    assert (y.dtype, total.dtype) == (BF16, expected) and torch.equal(total.float(), x.float())
    assert torch.autograd.grad((y, total), x, (y, total))[0].dtype == BF16


def test_the_sum_is_normalised_before_it_is_rounded(device):
    x, residual = (each.detach() for each in drawn(device, SHAPE, SHAPE, dtype=BF16))
    y = flash_attn.rms_norm_fn(x, None, None, residual, eps=1e-5)
    assert (y != norm(x.double() + residual).to(BF16)).float().mean() < 0.005
    assert (y != norm((x + residual).double()).to(BF16)).float().mean() > 0.1


@pytest.mark.parametrize("has_gradient", [False, True])
def test_results_are_written_where_they_are_asked_for(device, has_gradient):
    x, residual = drawn(device, SHAPE, SHAPE)
    out, residual_out = torch.empty_like(x), torch.empty_like(x)
    with torch.set_grad_enabled(has_gradient):
        y = flash_attn.rms_norm_fn(x, None, None, residual, eps=1e-5, out=out, residual_out=residual_out)
    close((y, out, residual_out), (norm(x + residual), norm(x + residual), x + residual))
    assert y.requires_grad == has_gradient


@pytest.mark.parametrize("kind", [flash_attn.DropoutAddLayerNorm, flash_attn.DropoutAddRMSNorm, flash_attn.RMSNorm])
def test_a_module_drops_values_only_in_training(kind):
    module, x = kind(WIDTH, **{"dropout_p" if kind is flash_attn.RMSNorm else "p": 0.5}), torch.randn(SHAPE)
    wanted = norm(2 * x, centered=kind is flash_attn.DropoutAddLayerNorm)
    assert (module(x, x) - wanted).abs().max() > 0.1
    close(module.eval()(x, x), wanted)


# ---- Mamba and fla.


@pytest.mark.parametrize("kind", [mamba.RMSNorm, mamba.LayerNorm])
@pytest.mark.parametrize(("group_size", "norm_before_gate"), [(None, True), (16, False), (16, True)])
@pytest.mark.sampled(2)
def test_mambas_norms(device, kind, group_size, norm_before_gate):
    module = with_random_parameters(kind(WIDTH, 1e-5, group_size, norm_before_gate), device)
    x, packed = drawn(device, SHAPE, (2, 5, 2 * WIDTH + 8))

    def formula(x, packed, weight, bias=0):
        gate = F.silu(packed[..., :WIDTH])
        groups = (x if norm_before_gate else x * gate).unflatten(-1, (-1, group_size or WIDTH))
        y = norm(groups, centered=kind is mamba.LayerNorm).flatten(-2) * weight + bias
        return y * gate if norm_before_gate else y

    assert_as_formula(module(x, packed[..., :WIDTH]), formula, [x, packed, *module.parameters()])


def test_a_gate_may_be_absent_and_fla_puts_it_first():
    x, z = torch.randn(2, *SHAPE)
    close(mamba.RMSNorm(WIDTH, norm_before_gate=False)(x), norm(x))
    close(fla.RMSNormGated(WIDTH)(x, z), norm(x * F.silu(z)))
    close(fla.LayerNormGated(WIDTH)(x, z), norm(x, centered=True) * F.silu(z))


@pytest.mark.parametrize(
    ("kind", "activation"), [(fla.FusedRMSNormGated, "swish"), (fla.FusedLayerNormGated, "sigmoid")]
)
def test_flas_gated_norms_with_a_residual_and_a_gate_in_heads(device, kind, activation):
    module = with_random_parameters(kind(WIDTH, activation=activation), device)
    leaves = x, g, residual = drawn(device, SHAPE, (10, 3, 16), SHAPE)
    curve = F.silu if activation == "swish" else torch.sigmoid

    def formula(x, g, residual, weight):
        total = x + residual
        return norm(total, weight, centered=kind is fla.FusedLayerNormGated) * curve(g).view(SHAPE), total

    assert_as_formula(module(x, g, residual, prenorm=True), formula, [*leaves, module.weight])


def test_flas_plain_norms(device):
    (x,) = drawn(device, SHAPE)
    close(fla.RMSNorm(WIDTH, zero_centered_weight=True, device=device)(x), norm(x))
    close(fla.LayerNorm(WIDTH, elementwise_affine=False)(x, x, True), (norm(2 * x, centered=True), 2 * x))
    assert_as_formula(fla.L2Norm(0.5)(x), lambda x: x / (x.square().sum(-1, keepdim=True) + 0.5).sqrt(), [x])
    assert fla.l2norm(x, output_dtype=BF16).dtype == BF16


# ---- All of them.

KEYS = {
    flash_attn.RMSNorm: ["weight"],
    flash_attn.DropoutAddRMSNorm: ["weight"],
    flash_attn.DropoutAddLayerNorm: ["weight", "bias"],
    mamba.RMSNorm: ["weight"],
    mamba.LayerNorm: ["weight", "bias"],
    fla.RMSNorm: ["weight"],
    fla.LayerNorm: ["weight"],
    fla.RMSNormGated: ["weight"],
    fla.LayerNormGated: ["weight", "bias"],
    fla.FusedRMSNormGated: ["weight"],
    fla.FusedLayerNormGated: ["weight"],
}


def test_state_dicts_and_pickles():
    x = torch.randn(SHAPE)
    for kind, keys in KEYS.items():
        module = with_random_parameters(kind(WIDTH), "cpu")
        assert list(module.state_dict()) == keys and "it already runs" in str(ours.patch(module))
        close(pickle.loads(pickle.dumps(module))(x, x), module(x, x))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="Dynamo cannot trace these")
def test_they_compile_into_one_graph(kernel_device):
    modules = [flash_attn.RMSNorm(WIDTH), mamba.RMSNorm(WIDTH, group_size=16), fla.FusedRMSNormGated(WIDTH)]
    first, second, third = (with_random_parameters(each, kernel_device) for each in modules)

    def model(x):
        y, total = first(x, prenorm=True, residual_in_fp32=True)
        return ours.l2_norm(fla.l2norm(third(second(y, x), x, total)), axis=(0, 2), clamp=True)

    (x,) = drawn(kernel_device, SHAPE, dtype=BF16)
    found, wanted = torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x)
    close(found, wanted)
    assert_near(*(torch.autograd.grad(y, x, x)[0] for y in (found, wanted)), 0.02)


def test_bad_arguments_are_named():
    x, weight = torch.randn(SHAPE), torch.ones(WIDTH)
    calls = {
        "dropout_p is 1": lambda: flash_attn.rms_norm_fn(x, weight, None, dropout_p=1),
        "x1 has shape": lambda: flash_attn.rms_norm_fn(x, weight, None, x, x1=x[0]),
        "rowscale has shape": lambda: flash_attn.rms_norm_fn(x, weight, None, rowscale=x[0, :, 0]),
        "residual is a list": lambda: flash_attn.rms_norm_fn(x, weight, None, [1.0]),
        "by keyword": lambda: flash_attn.RMSNorm(WIDTH, 1e-5, "cpu"),
        "zero_centered_weight is 'cpu'": lambda: flash_attn.RMSNorm(WIDTH, 1e-5, 0.0, "cpu"),
        "x1 is a list": lambda: flash_attn.rms_norm_fn(x, weight, None, x, x1=[1.0]),
        "rowscale is a float": lambda: flash_attn.rms_norm_fn(x, weight, None, rowscale=2.0),
        "group_size is 7": lambda: mamba.rmsnorm_fn(x, weight, None, group_size=7),
        "weight has shape": lambda: mamba.rmsnorm_fn(x, weight[:16], None, group_size=16),
        "activation is 'gelu'": lambda: fla.FusedRMSNormGated(WIDTH, activation="gelu"),
        "g is a NoneType": lambda: fla.FusedRMSNormGated(WIDTH)(x, None),
        "axis is 3": lambda: ours.l2_norm(x, axis=3),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


# ---- Our own functions that they rest on.


@pytest.mark.parametrize("axis", [-1, (0, 2)])
def test_l2_norm_and_its_derivatives_on_both_sides_of_the_clamp(device, axis):
    x = torch.randn(2, 2, 4, dtype=torch.float64) * torch.tensor([[1e-2], [1]])
    x = x.to(device).requires_grad_()

    def function(x):
        return ours.l2_norm(x, axis=axis, eps=0.1, clamp=True)

    close(function(x), x / x.norm(dim=axis, keepdim=True).clamp(min=0.1))
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def test_a_first_layers_call_and_its_derivatives(device):
    x, weight = drawn(device, (3, 8), 8, dtype=torch.float64)

    def function(x, weight):
        return ours.add_rms_norm(x, None, 8, weight, 1e-5)

    y, total = function(x, weight)
    close((y, total), (norm(x, weight), x))
    assert total.data_ptr() != x.data_ptr()
    assert torch.autograd.gradcheck(function, (x, weight), check_forward_ad=True, fast_mode=True)
    close(torch.vmap(function, (0, None))(x, weight), (y, total))


def test_the_second_derivative_of_an_l2_norm_that_saves_its_output(kernel_device):
    class Norm(torch.nn.Module):
        def forward(self, x):
            return (x * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6)).to(x.dtype)

    ours.patch(module := copy.deepcopy(Norm()), memory_efficient=True)
    x, dy = drawn(kernel_device, (3, 96), (3, 96))

    def second(module):
        return torch.autograd.grad(torch.autograd.grad(module(x), x, dy, create_graph=True)[0].square().sum(), x)[0]

    assert module(x).grad_fn.name() == "CupyNormBackward"
    assert_near(second(module), second(Norm()), 1e-4)
