"""The operators: opcheck, torch.compile, export, tracing and ONNX."""

import io
import subprocess
import sys

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close as close
from torch.utils._python_dispatch import TorchDispatchMode

import cupy_rmsnorm
import cupy_rmsnorm.torch as ours
from cupy_rmsnorm.torch._dispatch.operators import run, run_into

from ...support.torch_operations import HAS_TORCHSCRIPT, WRITTEN_OUT, fused, inputs, needs_torchscript, results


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
    transposed, constant = x.t().contiguous().t().detach().requires_grad_(), x.detach()
    torch.library.opcheck(run, ([transposed, weight, bias, other], "x weight bias residual -> y total", "{}"))
    torch.library.opcheck(run, ([constant], "x -> y rstd mean", "{'eps': 1e-06, 'centered': True}"))
    rstd = run([x], "x -> y rstd", "{}")[1]
    torch.library.opcheck(run, ([other, x, rstd, weight, bias], "dy x rstd weight bias -> dx dweight dbias", "{}"))
    torch.library.opcheck(run_into, ([constant], [torch.empty_like(constant)], "x -> y", "{}"))


@pytest.mark.parametrize("operation", WRITTEN_OUT)
@pytest.mark.sampled(3)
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
    assert [node.target for node in program.graph.nodes].count(run) == 4
    torch.export.save(program, saved := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(saved.getvalue())).module()
    x = torch.randn(9, 8, device=kernel_device, requires_grad=True)
    close(results(loaded, [x]), results(model, [x]))
    close(torch.func.jvp(loaded, (x,), (x.cos(),)), torch.func.jvp(model, (x,), (x.cos(),)), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(kernel_device, dynamo, tmp_path):
    if dynamo and torch.__version__ < "2.8":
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
    assert seen.count(run) == 2
    scripted = (torch.jit.trace(model, x), torch.jit.script(model)) if HAS_TORCHSCRIPT else ()
    for traced in (torch.fx.symbolic_trace(model), *scripted):
        close(traced(-x), wanted)


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_a_trace_records_no_guard_of_a_call_with_one_tensor_twice(kernel_device):
    def twice(x):
        return ours.add_rms_norm(*[ours.rms_norm(x, 8)] * 2, 8)

    twice(x := torch.randn(5, 8, device=kernel_device))
    close(torch.jit.trace(twice, x)(-x), twice(-x))  # it checks that a second trace, with no gradient, is the same


class Masked(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return self.norm(x[x[:, 0] > 0])


@pytest.mark.parametrize("strict", [False, True])
def test_rows_that_depend_on_data(kernel_device, strict):
    model, theirs = (Masked(kind.RMSNorm(8, device=kernel_device)) for kind in (ours, torch.nn))
    exported = torch.export.export(model, (torch.randn(6, 8, device=kernel_device),), strict=strict).module()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(model, fullgraph=True, backend=backend_for(kernel_device))
        for kept in (4, 1, 0):
            x = torch.rand(6, 8, device=kernel_device) + 1
            x[kept:] *= -1
            for each in (exported, compiled):
                close(results(each, [x.requires_grad_()]), results(theirs, [x]))


WITHOUT_US = """
import sys, torch
program, (x, y) = torch.export.load(sys.argv[1] + "/program.pt2"), torch.load(sys.argv[1] + "/wanted.pt")
torch.testing.assert_close(program.module()(x), y)
assert "cupy_rmsnorm" not in sys.modules
"""


def test_a_decomposed_program_runs_without_this_package(tmp_path):
    class Serving(Block):
        def forward(self, x):
            y, total = super().forward(x).detach(), x.clone()
            ours.add_rms_norm(y, total, (8,), out=y, residual_out=total)
            return y + total + ours.rms_norm_fp8(y, (8,)).scale

    model, x = Serving(), torch.randn(9, 8)
    program = torch.export.export(model, (torch.randn(5, 8),), dynamic_shapes={"x": {0: torch.export.Dim("rows")}})
    torch.export.save(program.run_decompositions(ours.decompositions()), tmp_path / "program.pt2")
    torch.save((x, model(x)), tmp_path / "wanted.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_US, tmp_path], check=True, cwd=tmp_path)


@pytest.mark.parametrize("outputs", [("out", "residual_out"), ("residual_out",)])
def test_compiled_code_adds_in_place_with_no_copy(kernel_device, outputs):
    if torch.__version__ < "2.7":
        pytest.skip("this torch cannot say that it is not exporting")

    def add(x, residual):
        given = {name: tensor for name, tensor in {"out": x, "residual_out": residual}.items() if name in outputs}
        return ours.add_rms_norm(x, residual, (128,), **given)[0]

    x, residual = torch.randn(2, 5, 128, device=kernel_device)
    wanted, x, residual = ours.add_rms_norm(x, residual, (128,)), x.clone(), residual.clone()
    y, (code,) = run_and_get_code(torch.compile(add, fullgraph=True), x, residual)
    close((y, residual), wanted, rtol=0, atol=0)
    assert "run_into" in code and "async_compile.triton" not in code and "async_compile.cpp" not in code


def test_a_changed_eps_is_compiled_again(kernel_device):
    model, x = ours.RMSNorm(8, 1e-6, device=kernel_device), torch.randn(5, 8, device=kernel_device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for model.eps in (1e-6, 0.5, 3):
        close(compiled(x), torch.nn.functional.rms_norm(x, (8,), eps=model.eps))


@pytest.mark.parametrize(
    ("signature", "options", "message"),
    [("x w -> y", "{}", "signature is"), ("x -> y", "{}", "signature is"), ("x weight -> y", "{'a': 1}", "has a, ")],
)
def test_the_operator_refuses_what_it_does_not_know(signature, options, message):
    with pytest.raises(ValueError, match=message):
        run([torch.ones(8), torch.ones(8)], signature, options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", [pytest.param("jit", marks=needs_torchscript), "make_fx"])
def test_the_array_api_refuses_a_tracer(device, tracer):
    trace = torch.jit.trace if tracer == "jit" else lambda function, x: make_fx(function)(x)
    x = torch.randn(5, 8, device=device)
    cupy_rmsnorm.rms_norm(x)
    with pytest.raises(RuntimeError, match="x is being traced"):
        trace(lambda x: cupy_rmsnorm.rms_norm(x), x)
