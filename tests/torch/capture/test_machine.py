"""A state machine takes a fused model and its stock twin through what users do, in any order.

CUPY_RMSNORM_TEST_EXAMPLES makes it run longer.
"""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import cupy_rmsnorm.torch as ours

from ...support.fusing import Norm, assert_near, assert_same_gradients, needs_fusing, run_machines, turned, uneven

transformers = pytest.importorskip("transformers")
pytestmark = needs_fusing
F32, BF16 = torch.float32, torch.bfloat16


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        like = {"device": base.weight.device, "dtype": base.weight.dtype, "bias": False}
        self.base, self.down, self.up = base, nn.Linear(32, 4, **like), nn.Linear(4, 32, **like)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Layer(nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx, self.norm, self.head_norm, self.last_norm = layer_idx, Norm(32), Norm(16), nn.LayerNorm(32)
        self.query, self.gate, self.up = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x, cos, sin, pivot, cache=None):
        """It raises in the middle if the pivot is negative."""
        q = self.head_norm(self.query(self.norm(x)).unflatten(-1, (2, 16)))
        q = (q * cos + turned(q) * sin).transpose(1, 2)
        keys = q if cache is None else cache.update(q, q, self.layer_idx)[0]
        x = x + F.scaled_dot_product_attention(q, keys, keys).transpose(1, 2).flatten(2)
        with torch.autocast(x.device.type, enabled=False):
            factor = torch.linalg.cholesky(pivot)[0, 0]
        hidden = self.last_norm(x)
        return x + F.dropout(torch.sigmoid(self.gate(hidden)) * self.up(hidden), 0.1, self.training) * factor


def _selective():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)


CHECKPOINTS = {
    "none": nn.Module.__call__,
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=_selective),
}


class Twins(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        stock = uneven(nn.ModuleList(map(Layer, range(2))), device, F32)
        self.models, self.device, self.dtype = (copy.deepcopy(stock), stock), device, F32
        self.report = ours.patch(self.models[0], fuse="always")
        self.autocasts, self.hooks, self.pending, self.caches, self.steps = False, [], [], None, 0

    def outputs(self, batch, length, call=nn.Module.__call__, pivot=1.0, caches=(None, None)):
        self.steps += 1
        for model, cache in zip(self.models, caches, strict=True):
            torch.manual_seed(self.steps)
            shapes = (batch, length, 32), (length, 1, 16), (length, 1, 16)
            x, cos, sin = (torch.randn(shape, device=self.device, dtype=self.dtype) for shape in shapes)
            x = x.requires_grad_(torch.is_grad_enabled())
            with torch.autocast(self.device, BF16, enabled=self.autocasts):
                for layer in model:
                    x = call(layer, x, cos, sin, torch.full((1, 1), pivot), cache)
            yield x

    def compare(self, found, wanted):
        assert_near(found, wanted, 0.01 if self.autocasts or self.dtype == BF16 else 1e-4)

    @rule(
        batch=st.sampled_from([1, 3]),
        length=st.integers(2, 7),
        kind=st.sampled_from([*CHECKPOINTS]),
        counts=st.booleans(),
    )
    def forward(self, batch, length, kind, counts):
        with FlopCounterMode(display=False) if counts else contextlib.nullcontext():
            found, wanted = self.outputs(batch, length, CHECKPOINTS[kind])
        self.compare(found, wanted)
        self.pending.append((found, wanted, self.autocasts or self.dtype == BF16))

    @precondition(lambda self: self.pending)
    @rule(counts=st.booleans())
    def backward(self, counts=False):
        *outputs, are_narrow = zip(*self.pending, strict=True)
        for model, ys in zip(self.models, outputs, strict=True):
            model.zero_grad()
            with FlopCounterMode(display=False) if counts else contextlib.nullcontext():
                sum(y.float().sin().sum() for y in ys).backward()
        found, wanted = ([each.grad for each in model.parameters()] for model in self.models)
        assert [each is None for each in found] == [each is None for each in wanted]
        found, wanted = ([each for each in gradients if each is not None] for gradients in (found, wanted))
        assert_same_gradients(found, wanted, 0.08 if any(are_narrow) else 1e-3)
        self.pending = []

    def settle(self):
        """Stock's own checkpoint would recompute another model than its forward ran."""
        if self.pending:
            self.backward()

    @rule(
        batch=st.sampled_from([1, 3]),
        repeats=st.integers(1, 5),
        mode=st.sampled_from([torch.no_grad, torch.inference_mode]),
    )
    def generate(self, batch, repeats, mode):
        caches = transformers.DynamicCache(), transformers.DynamicCache()
        with mode():
            kept = [list(self.outputs(batch, length, caches=caches)) for length in [4] + [1] * repeats]
        for found, wanted in kept:
            self.compare(found, wanted)
        for found, wanted in zip(*(cache.layers for cache in caches), strict=True):
            self.compare(found.keys, wanted.keys)

    @rule()
    def raise_in_a_block(self):
        self.settle()
        with pytest.raises(torch.linalg.LinAlgError):
            next(self.outputs(3, 4, pivot=-1.0))
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled(self.device)

    @rule()
    def switch_autocast(self):
        self.autocasts = not self.autocasts

    @rule(trains=st.booleans())
    def set_mode(self, trains):
        self.settle()
        for model in self.models:
            model.train(trains)

    @rule(name=st.sampled_from(["0.norm", "1.gate", "1"]), changes=st.booleans())
    def add_hook(self, name, changes):
        if changes:
            self.settle()
        hook = (lambda module, args, y: y / 2) if changes else (lambda *_: None)
        self.hooks.append(([model.get_submodule(name).register_forward_hook(hook) for model in self.models], changes))

    @precondition(lambda self: self.hooks)
    @rule()
    def remove_hook(self):
        handles, changes = self.hooks.pop()
        if changes:
            self.settle()
        for handle in handles:
            handle.remove()

    @rule(name=st.sampled_from(["0", "1.head_norm", "1.up"]), trains=st.booleans())
    def freeze(self, name, trains):
        self.settle()
        for model in self.models:
            model.get_submodule(name).requires_grad_(trains)

    @rule(dtype=st.sampled_from([F32, BF16]))
    def cast(self, dtype):
        self.settle()
        self.dtype = dtype
        for model in self.models:
            model.to(dtype)

    @rule()
    def update_weights(self):
        self.settle()
        with torch.no_grad():
            for model in self.models:
                model[0].gate.weight.mul_(0.9)
                model[1].up.weight.data = model[1].up.weight.data.flip(0)

    @rule(index=st.integers(0, 1))
    def add_or_remove_lora(self, index):
        self.settle()
        for layer in (model[index] for model in self.models):
            torch.manual_seed(0)
            layer.query = layer.query.base if isinstance(layer.query, Lora) else Lora(layer.query)

    def teardown(self):
        self.settle()
        assert "its graph raised" not in str(self.report)


def test_a_fused_model_and_its_twin(kernel_device):
    machines = run_machines(lambda: Twins(kernel_device))
    assert any(machine.report.share_fused for machine in machines)
