"""`norm_linear` in torch: eagerly, with gradients, under autocast, compiled and exported."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours
from cupy_rmsnorm.torch._dispatch import projection

from ...support.fusing import BF16, assert_near
from ...support.launches import launches


class Mlp(torch.nn.Module):
    def __init__(self, device, dtype=torch.float32):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(64))
        self.gate, self.up = torch.nn.Linear(64, 40), torch.nn.Linear(64, 40, bias=False)
        self.to(device, dtype)

    def forward(self, x):
        matrices, biases = [self.gate.weight, self.up.weight], [self.gate.bias, None]
        return ours.norm_linear(x, self.weight, matrices, matrix_biases=biases, glu="silu", eps=1e-6)

    def stock(self, x):
        y = F.rms_norm(x.float(), (64,), self.weight.float(), 1e-6).to(x.dtype)
        return F.silu(self.gate(y)) * self.up(y)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_row_counts_that_change_from_call_to_call(device, mode):
    mlp = Mlp(device, BF16)
    with mode():
        for shape in (1, 1, 64), (64,), (3, 64), (17, 64), (0, 64), (1, 1, 64):
            x = torch.randn(shape).to(mlp.weight)
            assert_near(mlp(x), mlp.stock(x), 0.004)


@torch.no_grad()
def test_a_few_rows_take_one_launch_and_the_bias_is_added_before_rounding(kernel_device):
    x, bias = torch.randn(3, 64).to(kernel_device, BF16), torch.randn(64).to(kernel_device, BF16)
    with launches() as launched:
        found = ours.norm_linear(x, None, 3 * torch.eye(64).to(x), matrix_biases=bias)
    assert launched == ["projection"]
    assert torch.equal(found, (3 * ours.rms_norm(x, (64,)).float() + bias.float()).to(BF16))


@torch.no_grad()
def test_a_matrix_that_was_written_just_before_is_read_as_it_is_now(kernel_device):
    x, matrix = torch.randn(3, 64).to(kernel_device, BF16), torch.empty(64, 64).to(kernel_device, BF16)
    for _ in range(3):
        source = torch.randn_like(matrix)
        found = ours.norm_linear(x, None, matrix.copy_(source))
        assert_near(found, F.linear(ours.rms_norm(x, (64,)), source), 0.004)


def test_gradients(device):
    mlp, x = Mlp(device), torch.randn(3, 64, device=device, requires_grad=True)
    found, wanted = (torch.autograd.grad(each(x).square().sum(), [x, *mlp.parameters()]) for each in (mlp, mlp.stock))
    close(found, wanted, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_autocast(device):
    mlp, x = Mlp(device), torch.randn(3, 64, device=device)
    with torch.autocast(device, BF16):
        assert_near(mlp(x), mlp.stock(x), 0.004)


@torch.no_grad()
def test_vmap_and_a_forward_derivative(device):
    mlp, x = Mlp(device), torch.randn(2, 3, 64, device=device)
    close(torch.vmap(mlp)(x), mlp.stock(x), rtol=1e-4, atol=1e-4)
    found, wanted = (torch.func.jvp(each, (x,), (x.flip(0),)) for each in (mlp, mlp.stock))
    close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_it_compiles_to_one_graph_for_any_row_count(kernel_device, needs_gradients):
    torch.compiler.reset()
    mlp = Mlp(kernel_device)
    backend = "inductor" if kernel_device == "cuda" else "aot_eager"
    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend=backend)
    with torch.set_grad_enabled(needs_gradients), torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 30):
            x = torch.randn(rows, 64, device=kernel_device)
            with launches() as launched:
                close(found := compiled(x), mlp.stock(x), rtol=1e-4, atol=1e-4)
            assert found.requires_grad == needs_gradients
            assert ("projection" in launched) == (rows == 3 and not needs_gradients)


def test_an_exported_program_is_saved_run_trained_and_decomposed(kernel_device):
    mlp, x, file = Mlp(kernel_device), torch.randn(3, 64, device=kernel_device), io.BytesIO()
    with torch.no_grad():
        program = torch.export.export(mlp, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert "cupy_rmsnorm.norm_linear" in str(program.graph)
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for given in (x, torch.randn(30, 64, device=kernel_device)):
        close(loaded(given), mlp.stock(given), rtol=1e-4, atol=1e-4)
    loaded(x).square().sum().backward()
    close(loaded.weight.grad, torch.autograd.grad(mlp.stock(x).square().sum(), mlp.weight)[0], rtol=1e-4, atol=1e-4)
    plain = program.run_decompositions(ours.decompositions())
    assert "cupy_rmsnorm" not in str(plain.graph)
    close(plain.module()(x), mlp.stock(x), rtol=1e-4, atol=1e-4)


def test_opcheck(kernel_device):
    tensors = [torch.randn(shape, device=kernel_device, requires_grad=True) for shape in ((3, 64), (40, 64))]
    settings = projection.settings_text("{'eps': 1e-06}", None)
    torch.library.opcheck(projection.operator, (tensors, "x matrices[0]", settings))


@pytest.mark.parametrize(
    ("matrix", "error", "message"),
    [
        (lambda x: x.new_ones(5, 7), ValueError, r"input of shape \(\d+, 8\) needs \(outputs, 8\)"),
        (lambda x: x.new_ones(5, 8).half(), TypeError, "has dtype float16"),
        (lambda x: x.new_ones(5, 8, device="meta"), ValueError, "is on meta"),
        (lambda x: x.new_ones(5, 8).cpu().numpy(), TypeError, "it must be a tensor"),
    ],
)
@pytest.mark.parametrize("rows", [3, 30])
def test_bad_input_is_refused_before_any_launch(device, matrix, error, message, rows):
    x = torch.ones(rows, 8, device=device)
    with launches() as launched, pytest.raises(error, match=message):
        ours.norm_linear(x, None, matrix(x))
    assert not launched
