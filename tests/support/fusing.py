"""What the tests of fusing share: a small model whose block a test writes, and the comparison with its stock twin."""

import collections
import copy
import os

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis.stateful import run_state_machine_as_test
from torch import nn

import cupy_rmsnorm.torch as ours

needs_fusing = pytest.mark.skipif(torch.__version__ < "2.7", reason="Dynamo cannot trace a patched norm")
# Torch 2.7 fixes a layer index of 0, so the first layer has graphs of its own.
GRAPHS_WITH_A_CACHE = 2 if torch.__version__ < "2.8" else 1
BF16 = torch.bfloat16
ROTATION, ADD, GATED_ADD, AFTER = "rotation", "the residual add", "the gated residual add", "an add after it"
MODULATION, FORK, SWIGLU = "modulation", "the sum of the residual's gradient", "a gated activation, silu"
ALONE, FIRST = "a rotation that follows no norm", "the rotation before it"
LAST_ADD, LAST_GATED_ADD = "the last residual add", "the last gated residual add"


def fusions(report):
    counts = collections.Counter()
    for entry in report.fused:
        counts.update(entry.note.removeprefix("with ").split(", ") if entry.note.startswith("with ") else [entry.note])
    return counts


def results(model, run, *arguments):
    """The output, and each parameter's gradient."""
    torch.manual_seed(3)
    y = run(model, *arguments)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y)
    parameters = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(y, parameters, dy, allow_unused=True, materialize_grads=True)
    return y, *gradients


def assert_near(found, wanted, most, least_size=0.0):
    assert found.dtype == wanted.dtype and found.shape == wanted.shape
    assert (found.double() - wanted.double()).norm() <= most * max(wanted.double().norm(), least_size)


def assert_same_gradients(found, wanted, most):
    """Each by itself. One whose terms cancel, as a key's bias's do, is held to a share of the largest."""
    least_size = 0.02 * max(each.double().norm() for each in wanted)
    for ours_, theirs in zip(found, wanted, strict=True):
        assert_near(ours_, theirs, most, least_size)


def assert_as_stock(fused, stock, run, *arguments):
    """Forward keeps every rounding, but for a rare last bit that spreads. Backward rounds less often."""
    found, wanted = (results(model, run, *arguments) for model in (fused, stock))
    is_narrow = found[0].itemsize == 2 or torch.is_autocast_enabled(found[0].device.type)
    assert found[0].stride() == wanted[0].stride()
    assert_near(found[0], wanted[0], 0.004 if is_narrow else 1e-4)
    assert_same_gradients(found[1:], wanted[1:], 0.04 if is_narrow else 1e-3)


def uneven(model, device, dtype=BF16):
    for parameter in (each for each in model.parameters() if each.ndim == 1):
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.to(device, dtype)


def run_machines(make):
    """Runs state machines through 20 steps each, and returns them. CUPY_RMSNORM_TEST_EXAMPLES says how many."""
    machines = []
    settings = hypothesis.settings(
        max_examples=int(os.environ.get("CUPY_RMSNORM_TEST_EXAMPLES", 3)),
        stateful_step_count=20,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run_state_machine_as_test(lambda: machines.append(make()) or machines[-1], settings=settings)
    return machines


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Block(nn.Module):
    """`body` is its forward."""

    def __init__(self, body):
        super().__init__()
        self.norm, self.head_norm, self.a, self.b = Norm(32), Norm(16), nn.Linear(32, 32), nn.Linear(32, 32)
        self.body = body

    def forward(self, x, cos, sin):
        return self.body(self, x, cos, sin)


class Model(nn.Module):
    def __init__(self, body, layers):
        super().__init__()
        self.first, self.layers = nn.Linear(32, 32), nn.ModuleList(Block(body) for _ in range(layers))
        self.call = nn.Module.__call__

    def forward(self, x, cos, sin):
        x = self.first(x)
        for layer in self.layers:
            x = self.call(layer, x, cos, sin)
        return x


def inputs(model, length=6):
    like, random = model.first.weight, torch.Generator().manual_seed(1)
    shapes = (3, length, 32), (length, 1, 16), (length, 1, 16)
    return [torch.randn(shape, generator=random).to(like.device, like.dtype) for shape in shapes]


def run(model, length=6):
    return model(*inputs(model, length))


def pair(body, device, dtype=BF16, layers=2, **options):
    fused = copy.deepcopy(stock := uneven(Model(body, layers), device, dtype))
    return fused, stock, ours.patch(fused, fuse="always", **options)


def turned(q):
    a, b = q.chunk(2, -1)
    return torch.cat([-b, a], -1)


def heads(m, x):
    return m.head_norm(m.a(x).view(x.shape[0], -1, 2, 16))


def whole(m, x, cos, sin):
    q = heads(m, x)
    total = x + (turned(q) * sin + cos * q).flatten(2)
    h = m.norm(total)
    return total + F.silu(m.a(h)) * m.b(h)


WHOLE = {ROTATION: 1, ADD: 1, SWIGLU: 1}
