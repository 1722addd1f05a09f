"""Runs every kernel, with each option and way of reaching memory, under compute-sanitizer's four tools."""

import concurrent.futures
import subprocess
import sys

import numpy as np

from . import fp8, group_norm, mxfp8, neighbours, projection
from .backends import LIMITS, Backend
from .oracle import OPERATIONS, Case, check

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
ODD = {"all": "ragged", "out": "offset"}
CASES = [
    *(Case(shape, operation, bias="same") for operation in OPERATIONS for shape in ((5, 520), (1100, 520), (3, 20000))),
    Case((1100, 331), "add", layouts=ODD),
    Case((5, 4099), "gate_after", "float16", options={"rounding": "before_weight", "weight_offset": 1.0}, layouts=ODD),
    Case((40, 65536)),
    Case((2, 600_004), "layer", "float32"),
    Case((2, 600_004), "layer", "float32", magnitude=1e25),
    Case((2, 72, 45), axis=(1,)),
    Case((3, 37, 5, 8), dtype="float64", axis=(0, 2)),
    Case((700, 3, 64), bias="same", parameter_shape=(3, 64)),
    Case((3, 20000), dtype="float32", magnitude=np.array([[1], [1e25], [1e-25]]), options={"eps": 0.0}),
    Case((0, 64)),
    Case((1100, 33), "add"),
    Case((2, 1032, 40), "layer", axis=(1,)),
    Case((9000, 2, 72), bias="same", parameter_shape=(9000, 1, 72)),
    Case((9001, 333), layouts={"dy": "transposed", "out": "transposed"}),
]


def run_norms(limits):
    with Backend(f"gpu-{limits}") as backend:
        for case in (*CASES, *neighbours.CASES.values()):
            check(backend, case)
        for case in group_norm.CASES.values() if not limits else ():  # it has one path on every GPU
            group_norm.check(backend, case)
        neighbours.check_packed_q_and_k(backend, (3, 300, 96), (-2, -1))
        fp8.check_layer_norm_with_powers_of_two(backend, "e4m3", None)
        for options in ({}, {"block_size": 128}, {"scale": np.float32([0.004])}):
            fp8.check_quantised(backend, Case((5, 1152), "add"), **options)
        fp8.check_quantised(backend, Case((3, 20001), layouts=ODD), "e5m2")
        for arguments in mxfp8.CASES:
            mxfp8.check(backend, *arguments)
        for case in projection.CASES.values() if limits != "staged" else ():  # it has no staged path
            projection.check(backend, case)


def run_torch_kernels():
    """The blocks' kernels, and the options that only torch reaches."""
    import torch

    from cupy_rmsnorm._spec.curves import checked_glu
    from cupy_rmsnorm._spec.options import Options
    from cupy_rmsnorm._spec.projection import Projection, named_operands
    from cupy_rmsnorm.torch import flash_attn, rms_norm
    from cupy_rmsnorm.torch._dispatch import kernels
    from cupy_rmsnorm.torch._dispatch.activation import ACTIVATIONS, Activation
    from cupy_rmsnorm.torch._dispatch.projection import project
    from cupy_rmsnorm.torch._dispatch.request import Request
    from cupy_rmsnorm.torch._fusion.calls import fused_norm, norm_beside_residual
    from cupy_rmsnorm.torch._mlp._delayed import Amaxes
    from cupy_rmsnorm.torch._mlp._fp8_activation import quantized_backward
    from cupy_rmsnorm.torch._mlp._magnitudes import largest_of_parts
    from cupy_rmsnorm.torch._mlp._quantize import Forms, quantize
    from cupy_rmsnorm.torch._mlp._recipes import DelayedScaling

    from . import cached_heads

    def randn(*shape):
        return torch.randn(shape).bfloat16().cuda()

    for name, cols in [*((name, 48) for name in ACTIVATIONS), ("swiglu", 26)]:
        activation, hidden = Activation.named(name, None), randn(37, cols)
        activation.backward([hidden], activation.forward(hidden))
    halves, swiglu = randn(37, 48).chunk(2, -1), Activation("silu", True, stepwise=True)
    swiglu.backward(halves, swiglu.forward(*halves))
    one = torch.ones((), device="cuda")
    Activation("silu", True).quantized(randn(37, 64), one)
    for rows, wants in (200, [True] * 3), (37, [False, False, True]):
        found = quantized_backward(swiglu, randn(rows, 288), randn(rows, 144), [one, one], torch.float8_e5m2, wants)
        assert all(each.float().isfinite().all() for each in found)  # reading them shows initcheck any gap
    quantize(matrix := randn(1000, 272), torch.float8_e4m3fn, Forms(True, False), "current", largest_of_parts(matrix))
    amaxes = Amaxes(1100, one.device)
    amaxes.record("fc1_input", randn(37).float())
    assert amaxes.advance(DelayedScaling(), []).values.isfinite().all()
    for how in ("current", "delayed", "strips", "squares", "mx"):
        quantize(randn(144, 272), torch.float8_e5m2, Forms(True, True), how, one)
        quantize(randn(5, 272), torch.float8_e4m3fn, Forms(True, False), how, one)
    for rows in (5, 1100):
        x, table = randn(rows, 4, 64).requires_grad_(), randn(rows, 1, 64)
        fused_norm(Options(skips_norm=True, stepwise=True).text, -1, 64, x=x, cos=table, sin=table)[0].backward(x)
        kernels.compute(Request(Options(fp8="e4m3"), {"x": x.detach(), "scale": one}, ("y", "amax")))
        x, weight = randn(rows, 520).requires_grad_(), randn(520).requires_grad_()
        rms_norm(x, (520,), weight, memory_efficient=True).backward(randn(rows, 520))
        # A copy of y and its readers' gradients, a first layer's total, and a clamp with its roundings.
        text = Options(out_dtype="float32", copy_dtype="bfloat16").text
        shared = norm_beside_residual(text, False, True, 4, x=x, weight=weight)
        torch.autograd.backward(shared, [each.detach() for each in shared])
        for options in (
            Options(starts_stream=True, keeps_total_wide=True),
            Options(clamp=True, rounds_unit_vector=True),
        ):
            fused_norm(options.text, -1, 520, x=x, weight=weight)[0].backward(randn(rows, 520))
        flash_attn.rms_norm_fn(x, weight, None, x.float(), x1=randn(rows, 520)).backward(randn(rows, 520))
    # A misaligned row is read in aligned pieces, so here, as above, each array ends where a piece does.
    layers = named_operands(randn(4, 328), randn(328), None, [randn(41, 328), randn(41, 328)], [randn(41), None])
    hidden, y = project(Projection(Options(), checked_glu("silu"), returns_normalised=True).text, layers)
    ended = project(Projection().text, named_operands(hidden, None, None, [randn(328, 41)], None) | {"addend": y})
    assert ended[0].isfinite().all()
    assert all(torch.equal(*pair) for pair in zip(*cached_heads.call("cuda"), strict=True))
    torch.cuda.synchronize()


def sanitize(job):
    tool, part = job
    # initcheck must see other libraries' kernels too, or their writes would count as missing.
    options = [] if tool == "initcheck" else ["--kernel-name", "kns=rmsnorm_"]
    options += ["--num-cuda-barriers", "1024"] if tool == "synccheck" else []  # it does not find the mailboxes itself
    command = [
        "compute-sanitizer",
        "--tool",
        tool,
        "--error-exitcode",
        "1",
        *options,
        sys.executable,
        "-m",
        __spec__.name,
    ]
    uncached = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
    done = subprocess.run([*uncached, *command, part], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    shown = done.stdout[:3000] if done.returncode else done.stdout.strip().splitlines()[-1]
    print(f"{tool}, {part or 'this GPU'}: {shown}", flush=True)
    return done.returncode


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run_torch_kernels() if sys.argv[1] == "torch" else run_norms(sys.argv[1])
    else:
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            sys.exit(any(list(pool.map(sanitize, [(tool, part) for tool in TOOLS for part in (*LIMITS, "torch")]))))
