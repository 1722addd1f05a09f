"""The torch functions, called eagerly."""

import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close as close
from torch.testing._internal.two_tensor import TwoTensor

import cupy_rmsnorm
import cupy_rmsnorm.torch as ours
from cupy_rmsnorm import reference
from cupy_rmsnorm._arrays.kinds import to_numpy
from cupy_rmsnorm.testing import assert_close

from ...support.backends import CAPTURE_MODE
from ...support.hard_inputs import DX, Y, near
from ...support.oracle import OPERATIONS, Case, assert_within_bounds
from ...support.torch_operations import EPS, WRITTEN_OUT, example, fused, inputs, results

every_operation = pytest.mark.parametrize("operation", OPERATIONS)


@every_operation
@pytest.mark.parametrize("parameter_axes", [1, 2])
def test_it_matches_plain_torch(device, operation, parameter_axes):
    tensors = inputs(device, (5, 3, 8), parameter_axes=parameter_axes)
    for _ in range(2):  # prepared, then remembered
        close(results(fused(operation), tensors), results(WRITTEN_OUT[operation], tensors))


@pytest.mark.parametrize(
    "case",
    [
        Case((21, 328), bias="float32", options={"rounding": "before_weight", "weight_offset": 1.0}),
        Case((21, 328), dtype="float16", weight="float32", options={"out_dtype": "float32"}),
        Case((4, 6, 8), dtype="float32", axis=(-2, -1), weight=None, bias="same"),
        Case((3, 24), dtype="float32", magnitude=torch.tensor([[1], [1e25], [1e-25]]).numpy(), options={"eps": 0.0}),
    ],
    ids=["llama", "wide output", "two axes", "extreme rows"],
)
def test_it_is_within_the_bounds_of_float64(device, case):
    arrays = {name: a for name, a in case.arrays().items() if a is not None}
    tensors = {
        name: torch.tensor(a.astype(float), device=device).to(getattr(torch, a.dtype.name))
        for name, a in arrays.items()
    }
    dy, options = tensors.pop("dy"), {"eps": EPS, **case.options}
    options |= {"out_dtype": dy.dtype}
    x = tensors["x"].requires_grad_()
    parameters = {name: tensor.requires_grad_() for name, tensor in tensors.items() if name != "x"}
    y = ours.rms_norm(x, x.shape[-len(case.axis) :], **parameters, **options)
    y.backward(dy)
    found = {"y": y, **{f"d{name}": tensor.grad for name, tensor in tensors.items()}}
    found = {name: to_numpy(name, tensor) for name, tensor in found.items()}
    assert_within_bounds(found, "plain", arrays, axis=case.axis, **case.options)


def test_the_default_eps_is_that_of_the_sums(device):
    for dtype, eps in (torch.bfloat16, 2.0**-23), (torch.float64, 2.0**-52):
        x = torch.full((4,), eps**0.5, dtype=dtype, device=device)
        assert_close(ours.rms_norm(x, [4]), reference.rms_norm(x, eps=eps), ulps=2)


def test_a_broadcast_gradient(device):
    x, weight = example(device)
    ours.rms_norm(x, 4, weight, EPS).sum().backward()
    assert x.grad.tolist() == near(DX) and weight.grad.tolist() == near(Y)


def test_the_incoming_gradient_is_not_overwritten(device):
    (x, weight), ones = example(device), torch.ones(4, device=device)
    (ours.rms_norm(x, (4,), weight, EPS) + x).backward(ones)
    assert x.grad.tolist() == near([1.2434, 1.1217, 1, 0.8783]) and ones.tolist() == [1] * 4


@every_operation
@pytest.mark.sampled(5)
def test_every_combination_of_requires_grad(device, operation):
    tensors = inputs(device)
    wanted = results(WRITTEN_OUT[operation], tensors)[1:]
    for needs in itertools.product((False, True), repeat=4):
        leaves = [tensor.detach().requires_grad_(need) for tensor, need in zip(tensors, needs, strict=True)]
        if (y := fused(operation)(*leaves)).requires_grad:
            y.backward(torch.arange(24.0, dtype=y.dtype, device=device).cos().view(3, 8))
        for leaf, need, gradient in zip(leaves, needs, wanted, strict=True):
            close(leaf.grad, gradient if need and gradient.any() else None)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_either_output_of_the_fused_add_may_go_unused(device, used):
    x, _ = example(device, torch.bfloat16)
    residual = torch.zeros(4, device=device, requires_grad=True)
    outputs = ours.add_rms_norm(x, residual, (4,), eps=EPS)
    assert [output.dtype for output in outputs] == [torch.bfloat16, torch.float32]
    sum(outputs[index].sum() for index in used).backward()
    wanted = [dx * (0 in used) + (1 in used) for dx in DX]
    assert residual.grad.tolist() == near(wanted) and x.grad.tolist() == pytest.approx(wanted, abs=0.005)


def test_one_tensor_as_two_arguments(device):
    x, *_ = inputs(device)
    for _ in range(2):
        close(
            results(lambda x: fused("add")(x, x, x[0], x[0]), [x]),
            results(lambda x: WRITTEN_OUT["add"](x, x, x[0], x[0]), [x]),
        )


def test_the_fused_add_in_place(device):
    x, residual, weight, _ = (tensor.detach() for tensor in inputs(device))
    for _ in range(2):
        wanted, version = ours.add_rms_norm(x, residual, (8,), weight), x._version
        y, total = ours.add_rms_norm(x, residual, (8,), weight, out=x, residual_out=residual)
        assert y is x and total is residual and x._version > version
        close((y, total), wanted, rtol=0, atol=0)
    with pytest.raises(ValueError, match="out overlaps input"):
        ours.add_rms_norm(x[:2], residual[:2], (8,), out=x[1:])
    with pytest.raises(RuntimeError, match="out is given, but an argument needs a gradient"):
        ours.add_rms_norm(x, residual, (8,), weight.requires_grad_(), out=x)


@pytest.mark.parametrize("options", [{}, {"block_size": 64}, {"fp8": "e5m2", "scale": 0.01}], ids=str)
def test_fp8(device, options):
    x, residual, weight, _ = (tensor.detach() for tensor in inputs(device, (5, 128), torch.bfloat16))
    options = {
        name: torch.tensor([value], device=device) if name == "scale" else value for name, value in options.items()
    }
    found = ours.rms_norm_fp8(x, (128,), weight, EPS, residual=residual, **options)
    exact = reference.rms_norm_fp8(x, weight, residual=residual, **options)
    assert found.data.dtype == (torch.float8_e5m2 if "fp8" in options else torch.float8_e4m3fn)
    assert_close(found.data, exact.data, ulps=0.7)
    close(found.scale.cpu(), torch.as_tensor(exact.scale).float().cpu(), rtol=0.01, atol=0)
    assert_close(found.total, exact.total, ulps=0)
    with pytest.raises(RuntimeError, match="rms_norm_fp8 has no gradient"):
        ours.rms_norm_fp8(x, (128,), weight.requires_grad_(), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["row", "block", "given"])
def test_fp8_goes_straight_into_scaled_mm(scaling):
    x, matrix = (
        torch.randn(256, 512, device="cuda").bfloat16(),
        torch.randn(128, 512, device="cuda").to(torch.float8_e4m3fn),
    )
    options = {"row": {}, "block": {"block_size": 128}, "given": {"scale": torch.tensor([0.02], device="cuda")}}[
        scaling
    ]
    data, scale, _ = ours.rms_norm_fp8(x, (512,), **options)
    ones = {"row": torch.ones(1, 128), "block": torch.ones(4, 128), "given": torch.ones(1)}[scaling].cuda()
    product = torch._scaled_mm(data, matrix.t(), scale, ones, out_dtype=torch.bfloat16)
    wanted = F.rms_norm(x.float(), (512,)) @ matrix.float().t()
    assert (product - wanted).norm() < 0.04 * wanted.norm()


def test_empty_input(device):
    x, weight = (
        torch.empty(3, 0, 64, device=device, requires_grad=True),
        torch.ones(64, device=device, requires_grad=True),
    )
    ours.rms_norm(x, (64,), weight).sum().backward()
    assert x.grad.shape == x.shape and weight.grad.tolist() == [0] * 64


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_float32_weight_changes_no_dtype(device, autocast, dtype):
    x, weight = example(device, dtype, torch.float32)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        y = ours.rms_norm(x, (4,), weight, EPS)
    y.sum().backward()
    assert (y.dtype, x.grad.dtype, weight.grad.dtype) == (dtype, dtype, torch.float32)
    assert y.tolist() == pytest.approx(Y, abs=0.004) and weight.grad.tolist() == near(Y)


def test_calls_that_differ_in_one_way_are_not_confused(device):
    x, other, weight, bias = inputs(device, (8, 8))
    flat = torch.randn(65, dtype=torch.float64, device=device, requires_grad=True)
    layouts = [
        x,
        x.t(),
        x.float(),
        torch._neg_view(x),
        flat[1:].view(8, 8),
        x[:1].expand(8, 8),
        torch.nn.Parameter(x.detach()),
    ]
    for each in layouts * 2:
        tensors = (each, other, weight.to(each.dtype), bias.to(each.dtype))
        close(results(fused("plain"), tensors), results(WRITTEN_OUT["plain"], tensors))
        close(ours.rms_norm(each, (8,), None, EPS, bias=tensors[2]), WRITTEN_OUT["plain"](each, None, 1, tensors[2]))
        close(ours.rms_norm(each, (8,), tensors[2], EPS), WRITTEN_OUT["plain"](each, None, tensors[2], 0))
    for dy in (
        other,
        other.t(),
        torch._neg_view(other),
        torch._efficientzerotensor(8, 8, dtype=x.dtype, device=device),
    ) * 2:
        close(*(torch.autograd.grad(f(x, other, weight, bias), x, dy) for f in (fused("plain"), WRITTEN_OUT["plain"])))


def test_saved_tensors_may_come_back_in_another_layout(device):
    tensors = inputs(device, (8, 8))
    wanted = results(fused("plain"), tensors)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().t().contiguous(), lambda t: t.t()):
        close(results(fused("plain"), tensors), wanted)


def test_results_are_no_views_and_a_saved_input_is_watched(kernel_device):
    x, other, *_ = inputs(kernel_device)
    hidden = x * 1
    outputs = [ours.rms_norm(hidden, (8,)), *ours.add_rms_norm(hidden, other, (8,)), ours.rms_norm(x.detach(), (8,))]
    assert all(output._base is None for output in outputs)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs[0].sum().backward()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"normalized_shape": (3,)}, r"normalized_shape is \(3,\).*\(3, 8\)"),
        ({"normalized_shape": ()}, "normalized_shape is"),
        ({"normalized_shape": 8.0}, "normalized_shape is 8.0"),
        ({"input": [1.0]}, "input is a list"),
        ({"input": None}, "input is a NoneType"),
        ({"input": torch.ones(3, 8, dtype=torch.int64)}, "input has dtype int64"),
        ({"input": torch.ones(3, 8).to_sparse()}, "input is sparse"),
        ({"weight": torch.ones(7)}, r"weight has shape \(7,\)"),
        ({"weight": torch.ones(8, device="meta")}, "weight is on meta, but input is on"),
        ({"eps": -1.0}, "eps is -1.0"),
        ({"eps": torch.tensor(1e-6)}, "eps is tensor"),
        ({"rounding": None}, "rounding is None"),
        ({"out_dtype": torch.int8}, "out_dtype is torch.int8"),
        ({"out_dtype": "float32"}, "out_dtype is 'float32'"),
    ],
)
def test_refusals(device, arguments, message):
    arguments = {"input": torch.ones(3, 8), "normalized_shape": (8,)} | arguments
    with pytest.raises((TypeError, ValueError), match=message):
        ours.rms_norm(**{name: a.to(device) if getattr(a, "is_cpu", False) else a for name, a in arguments.items()})


@pytest.mark.parametrize("offset", [0, 8])
@pytest.mark.parametrize("name", ["input", "weight"])
def test_a_freed_tensor_is_refused_by_every_way_in(device, name, offset):
    block = ours.LayerNormMLP(8, 8, device=device)
    block.layer_norm_weight = torch.nn.Parameter(torch.ones(16, device=device)[offset : offset + 8])
    x, weight = torch.ones(32, device=device)[offset : offset + 16].view(2, 8), block.layer_norm_weight
    calls = [
        lambda: ours.rms_norm(x, (8,), weight),
        lambda: ours.layer_norm(x, (8,), weight.detach()),
        lambda: cupy_rmsnorm.rms_norm(x, weight.detach()),
        lambda: reference.rms_norm(x, weight),
        lambda: block(x),
    ]
    for call in calls:
        call()
    (x if name == "input" else weight).untyped_storage().resize_(0)
    for call in calls:
        with pytest.raises(ValueError, match=f"({'x|inp|input' if name == 'input' else 'weight'}) has no memory"):
            call()


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"eps": 1.0}, {"eps": True}),
        ({"weight_offset": 0}, {"weight_offset": False}),
        ({}, {"normalized_shape": (8.0,)}),
    ],
    ids=str,
)
def test_a_refusal_does_not_depend_on_the_calls_before(device, good, bad):
    arguments = {"input": torch.ones(3, 8, device=device), "normalized_shape": (8,)}
    ours.rms_norm(**arguments | good)
    with pytest.raises(TypeError, match=next(iter(bad))):
        ours.rms_norm(**arguments | bad)
    cupy_rmsnorm.rms_norm(arguments["input"], axis=(1,))
    with pytest.raises(TypeError, match="axis is"):
        cupy_rmsnorm.rms_norm(arguments["input"], axis=(True,))


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("wrap", [lambda t: t.as_subclass(Marked), lambda t: TwoTensor(t, t.clone())])
def test_a_refusal_on_a_subclass_writes_nothing(device, wrap):
    x, out, short = (wrap(torch.full(shape, 2.0, device=device)) for shape in ((3, 8), (3, 8), (1, 8)))
    for residual_out, message in (short, "residual_out has shape"), (out, "out overlaps residual_out"):
        with pytest.raises(ValueError, match=message):
            ours.add_rms_norm(x, x, (8,), out=out, residual_out=residual_out)
        assert getattr(out, "a", out).eq(2).all()
    assert ours.add_rms_norm(x, x, (8,), out=out)[0] is out and getattr(out, "a", out).sub(1).abs().max() < 1e-6


@pytest.mark.parametrize("size", [3e-14, 1e-30, 1e13, 1e30])
@pytest.mark.parametrize("operation", [ours.rms_norm, ours.layer_norm])
def test_the_gradient_of_a_tiny_or_huge_row(device, operation, size):
    x, theirs = size * torch.randn(3, 8, device=device), getattr(F, operation.__name__)
    found = results(lambda x: operation(x, (8,), eps=0.0), [x.requires_grad_()])
    wanted = results(lambda x: theirs(x, (8,), eps=0.0), [x.double()])
    close((found[0], found[1] * size), (wanted[0].float(), (wanted[1] * size).float()))


def test_a_constant_row_has_a_layer_norm_of_zeros(device):
    x = torch.tensor([[1000.1], [1000000.1]], device=device).repeat(1, 768)
    assert not ours.layer_norm(x, (768,)).any()


def test_fp8_keeps_an_infinity_from_becoming_finite(device):
    bias = torch.tensor([0, torch.inf, 0, 0], device=device)
    data, scale, _ = ours.rms_norm_fp8(torch.ones(4, device=device), 4, bias=bias)
    close(data.float() * scale, 1 + 0 * bias, equal_nan=True)


def test_a_sparse_gradient(device):
    x, _, weight, bias = inputs(device)
    dy = torch.eye(3, 8, dtype=x.dtype, device=device)
    found = torch.autograd.grad(ours.layer_norm(x, (8,), weight, bias), (x, weight, bias), dy.to_sparse())
    close(found, torch.autograd.grad(F.layer_norm(x, (8,), weight, bias), (x, weight, bias), dy))


@pytest.mark.parametrize("operation", ["plain", "add", "layer"])
def test_memory_efficient_gives_the_same_gradients(device, operation):
    tensors = inputs(device)
    for _ in range(2):
        close(results(fused(operation, memory_efficient=True), tensors), results(WRITTEN_OUT[operation], tensors))


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_memory_efficient_frees_the_input(kernel_device, memory_efficient):
    device = kernel_device
    hidden = torch.randn(64, 1024, device=device, requires_grad=True) + 1
    storage, before = weakref.ref(hidden.untyped_storage()), device == "cuda" and torch.cuda.memory_allocated()
    y = ours.rms_norm(hidden, (1024,), memory_efficient=memory_efficient)
    del hidden
    assert (storage() is None) == memory_efficient
    assert device == "cpu" or (torch.cuda.memory_allocated() - before < y.nbytes // 2) == memory_efficient


def test_memory_efficient_stays_finite_where_the_weight_is_zero(device):
    x, other, weight, bias = inputs(device, dtype=torch.float32)
    weight = torch.tensor([0, 1e-42, 1e-30, -1e-8, 1, 1, 1, 1], device=device, requires_grad=True)
    assert all(
        each.isfinite().all() for each in results(fused("plain", memory_efficient=True), (x, other, weight, bias))
    )
    with pytest.raises(ValueError, match="memory_efficient is True, but with gate"):
        fused("gate_after", memory_efficient=True)(x, other, weight, bias)


def test_a_jagged_tensor(device):
    parts = [torch.randn(rows, 8, device=device) for rows in (2, 5)]
    nested = torch.nested.nested_tensor(parts, layout=torch.jagged)
    close(
        (ours.rms_norm(nested, (8,), eps=EPS) + nested).unbind(), tuple(F.rms_norm(p, (8,), eps=EPS) + p for p in parts)
    )


@pytest.mark.filterwarnings("ignore")
def test_nested_tensors_keep_their_lengths_and_gradients(device):
    parts = [torch.randn(rows, 8, device=device, requires_grad=True) for rows in (2, 5)]
    offsets = torch.tensor([0, 2, 7], device=device)
    jagged = torch.nested.nested_tensor_from_jagged(torch.cat(parts), offsets, min_seqlen=2, max_seqlen=5)
    y = ours.layer_norm(jagged, (8,))
    assert (y._maybe_min_seqlen, y._maybe_max_seqlen) == (2, 5)
    dense, nested = parts[0].detach(), torch.nested.nested_tensor(parts)
    for call in (
        lambda x: ours.rms_norm(dense, (8,), x),
        lambda x: ours.gated_rms_norm(dense, x, (8,)),
        lambda x: torch.ops.cupy_rmsnorm.run([x], "x -> y", "{}"),
    ):
        call(dense.clone())
        with pytest.raises(TypeError, match="is sparse or nested"):
            call(nested)
    close(
        results(lambda *p: torch.cat(ours.layer_norm(torch.nested.as_nested_tensor(list(p)), (8,)).unbind()), parts),
        results(lambda *p: F.layer_norm(torch.cat(p), (8,)), parts),
    )


def test_prepared_calls_hold_no_tensor(kernel_device):
    tensors = inputs(kernel_device)
    results(fused("add"), tensors)
    alive = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del tensors
    gc.collect()
    assert not any(reference() for reference in alive)


@pytest.mark.gpu
def test_it_runs_on_the_current_stream():
    (source, weight), x = example("cuda"), torch.zeros(4, device="cuda")
    with torch.no_grad():
        ours.rms_norm(x, (4,), weight, EPS)  # compiling would hide a race
        torch.cuda.synchronize()
        with torch.cuda.stream(side := torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            y = ours.rms_norm(x.copy_(source), (4,), weight, EPS)
            assert not side.query(), "the call waited for the device"
            assert y.tolist() == near(Y)


@pytest.mark.gpu
@pytest.mark.parametrize("operation", WRITTEN_OUT)
def test_graph_capture(operation):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        tensors, graph = inputs("cuda", (700, 520), torch.float32), torch.cuda.CUDAGraph()
        # With no warm-up: compiling works under capture too.
        with torch.cuda.graph(graph, stream=side, capture_error_mode=CAPTURE_MODE):
            captured = results(fused(operation), tensors)
            quantized = ours.rms_norm_fp8(tensors[0].detach(), (520,))
        with torch.no_grad():
            for tensor in tensors:
                tensor.normal_()
        graph.replay()
        close(captured, results(fused(operation), tensors), rtol=0, atol=0)
        assert torch.equal(quantized.data.float(), ours.rms_norm_fp8(tensors[0].detach(), (520,)).data.float())


@pytest.mark.gpu
def test_a_device_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, weight = example("cuda:1")
    y = ours.rms_norm(x, (4,), weight, EPS)
    y.sum().backward()
    assert y.device == x.device and y.tolist() == near(Y) and torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="weight is on cuda:0, but input is on cuda:1"):
        ours.rms_norm(x, (4,), weight.to("cuda:0"))
