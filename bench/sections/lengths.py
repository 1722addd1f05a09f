"""What changing lengths and compiling cost on the device, in compilations and in memory."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from ..harness import timing, workloads
from ..harness.section import Bar, Rows, Section, Table

_EVERY_LENGTH = """
import json, mmap, time, torch, cupy, cupy_rmsnorm, cupy_rmsnorm.torch as ours
from cupy_rmsnorm._runtime import devices
x = torch.randn(100_000, 1024, dtype=torch.bfloat16, device="cuda")
weights = [x[0, :cols].clone().requires_grad_() for cols in (1024, 128)]
def train(tokens):
    for weight in weights:
        leaf = x[:tokens].view(tokens, -1, len(weight)).requires_grad_()
        y = ours.rms_norm(leaf, weight.shape, weight)
        torch.autograd.grad(y, (leaf, weight), y)
def infer(tokens):
    with torch.no_grad():
        ours.rms_norm(x.view(-1, 128)[:tokens], (128,), weights[1])
def state():
    torch.cuda.synchronize()
    return len(devices.device(0).kernels), int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE / 1e6
torch.autograd.grad(weights[0].sum(), weights[0], weights[0][0])
state()
start = time.perf_counter()
with cupy_rmsnorm.warm_up():
    train(2048), infer(2048)
seconds, warmed = time.perf_counter() - start, state()
for tokens in (100_000, *range(1, 1024), *range(1024, 16385, 16)):
    train(tokens)
trained = state()
for tokens in range(100_000, 0, -1):
    infer(tokens)
print(json.dumps([seconds, warmed[0], state()[0] - warmed[0], state()[1] - trained[1]]))
"""


def _every_length() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        printed = subprocess.check_output([sys.executable, "-c", _EVERY_LENGTH], env=environment)
    seconds, kernels, later, megabytes = json.loads(printed)
    figures = [
        ("`warm_up()` of two widths with an empty cache, seconds", seconds, None),
        ("kernels that it compiles", kernels, None),
        ("kernels compiled afterwards, on 1 to 100,000 tokens", later, 0),
        ("growth of the process over 100,000 lengths, MB", megabytes, 5),
    ]
    return {"figures": figures}


def _compiled_add() -> dict[str, Any]:
    workload = next(each for each in workloads.FUSIONS if each.ours is workloads.add_in_place)
    sets = [workload.inputs() for _ in range(2)]
    eager, compiled = (
        timing.device_microseconds([functools.partial(function, *inputs) for inputs in sets])
        for function in (workload.ours, torch.compile(workload.ours, fullgraph=True))
    )
    return {"figures": [(f"{workload.name}: compiled over eager device time", compiled / eager, 1.05)]}


def _bars(rows: Rows) -> Iterator[Bar]:
    yield from (Bar(*figure) for row in rows for figure in row["figures"] if figure[2] is not None)


def _table(rows: Rows) -> Table:
    yield ["what", "measured", "at most"]
    for what, value, limit in (figure for row in rows for figure in row["figures"]):
        yield [what, f"{value:.3g}", "" if limit is None else f"{limit:g}"]


SECTION = Section({"every length": _every_length, "compiled add": _compiled_add}, _table, _bars)
