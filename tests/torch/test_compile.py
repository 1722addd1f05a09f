"""The operators: opcheck, torch.compile, export, tracing and ONNX."""

import io

import pytest
import torch
from torch.testing import assert_close as close
from torch.utils._python_dispatch import TorchDispatchMode

import cupy_rmsnorm.torch as ours
from cupy_rmsnorm.torch._operators import norm, norm_backward

from ..oracle import OPERATIONS
from .common import WRITTEN_OUT, fused, inputs, results


@pytest.fixture(autouse=True)
def forget_compilations():
    torch.compiler.reset()


def backend_for(device):
    """Inductor's C++ takes half a minute to compile on the CPU."""
    return "inductor" if device == "cuda" else "aot_eager"


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.linear = (
            ours.RMSNorm(8, rounding="before_weight"),
            ours.LayerNorm(8),
            torch.nn.Linear(8, 8),
        )

    def forward(self, x):
        y, total = ours.add_rms_norm(self.linear(self.first(x)), x, (8,), self.first.weight)
        return self.second(ours.gated_rms_norm(y, total, (8,)))


def test_opcheck(kernel_device):
    x, other, weight, bias = inputs(kernel_device)
    torch.library.opcheck(norm, (x.t().contiguous().t().detach().requires_grad_(), weight, bias, other, None, None, 1))
    torch.library.opcheck(norm, (x.detach(), None, None, None, None, None, 1, 1e-6, 0.0, "once", None, False, True))
    rstd = norm(x, weight, bias, None, None, None, 1)[2]
    torch.library.opcheck(norm_backward, (other, None, x, rstd, None, weight, bias, None, 0b11001, None, None, 1))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_it_trains_under_one_graph_with_dynamic_shapes(kernel_device, operation):
    compiled = torch.compile(fused(operation), fullgraph=True, dynamic=True, backend=backend_for(kernel_device))
    for rows in (5, 7, 11):
        tensors = inputs(kernel_device, (rows, 3, 8), parameter_axes=1 + (operation == "plain"))
        with torch._dynamo.config.patch(error_on_recompile=rows > 5):
            close(results(compiled, tensors), results(WRITTEN_OUT[operation], tensors))


def test_memory_efficient_with_a_transposed_input(kernel_device):
    def function(run):
        return lambda x, other, weight, bias: run((x * 2).transpose(0, 1), other, weight, bias).cos()

    tensors = inputs(kernel_device, (5, 3, 8))
    compiled = torch.compile(
        function(fused("plain", memory_efficient=True)), fullgraph=True, backend=backend_for(kernel_device)
    )
    close(results(compiled, tensors), results(function(WRITTEN_OUT["plain"]), tensors))


def test_serving_calls_compile(device):
    def serve(x, residual):
        ours.add_rms_norm(x, residual, (128,), out=x, residual_out=residual)
        rows, blocks = ours.rms_norm_fp8(x, (128,)), ours.rms_norm_fp8(x, (128,), residual=residual, block_size=64)
        return x, residual, rows.data.float(), rows.scale, blocks.data.float(), blocks.scale, blocks.total

    tensors = torch.randn(2, 5, 128, device=device)
    compiled = torch.compile(serve, fullgraph=True, backend=backend_for(device))
    close(compiled(*[each.clone() for each in tensors]), serve(*[each.clone() for each in tensors]), rtol=0, atol=0)


@pytest.mark.gpu
def test_reduce_overhead_trains_on_our_kernels():
    model = Block().cuda()
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        tensors = (torch.randn(64, 8, device="cuda", requires_grad=True), *model.parameters())
        torch.compiler.cudagraph_mark_step_begin()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            found = [each.clone() for each in results(lambda x, *_: compiled(x), tensors)]
            torch.cuda.synchronize()
        close(found, list(results(lambda x, *_: model(x), tensors)), atol=1e-4, rtol=1e-4)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert {"rmsnorm_fused_forward", "rmsnorm_short_backward"} <= {event.name for event in profile.events()}


@pytest.mark.parametrize("strict", [False, True])
def test_export_round_trips(kernel_device, strict):
    model, shapes = Block().to(kernel_device), {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(
        model, (torch.randn(5, 8, device=kernel_device),), dynamic_shapes=shapes, strict=strict
    )
    assert [node.target for node in program.graph.nodes].count(norm) == 4
    torch.export.save(program, saved := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(saved.getvalue())).module()
    x = torch.randn(9, 8, device=kernel_device, requires_grad=True)
    close(results(loaded, [x]), results(model, [x]))
    close(torch.func.jvp(loaded, (x,), (x.cos(),)), torch.func.jvp(model, (x,), (x.cos(),)), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(kernel_device, dynamo, tmp_path):
    if dynamo and torch.__version__ < "2.7":
        pytest.skip("this exporter does not yet tell a model that it is being exported")
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = Block().to(kernel_device).eval(), torch.randn(5, 8, device=kernel_device)
    torch.onnx.export(model, (torch.randn_like(x),), str(tmp_path / "model.onnx"), dynamo=dynamo, input_names=["x"])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    close(torch.tensor(session.run(None, {"x": x.cpu().numpy()})[0]), model(x).cpu())


@pytest.mark.filterwarnings("ignore")
def test_tracers_and_modes_see_the_operator_after_an_eager_call(kernel_device):
    model, x = ours.RMSNorm(8, device=kernel_device), torch.randn(5, 8, device=kernel_device)
    wanted, seen = (model(x), model(-x))[1], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **(kwargs or {}))

    y = model(x)
    torch.autograd.grad(y, model.weight, y, retain_graph=True)
    with Watch():
        model(x)
        torch.autograd.grad(y, model.weight, y)
    assert norm in seen and norm_backward in seen
    scripted = (torch.jit.trace(model, x), torch.jit.script(model)) if hasattr(torch.jit, "trace") else ()
    for traced in (torch.fx.symbolic_trace(model), *scripted):
        close(traced(-x), wanted)
