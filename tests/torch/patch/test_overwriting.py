"""A patched model that writes into a norm's input trains as stock does, and one that does not is spared the copy."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import cupy_rmsnorm.torch as ours

from ...support.fusing import Model, assert_as_stock, needs_fusing, run, uneven

each_way = pytest.mark.parametrize("fuse", [False, pytest.param("always", marks=needs_fusing)])


def twins(stock, device, fuse):
    uneven(stock, device)
    stock.layers[0].norm.weight.data[:3] = 0  # whose gradient could not be had from the norm's output
    ours.patch(patched := copy.deepcopy(stock), fuse=fuse)
    return patched, stock


def in_the_block(m, x, *_):
    x = x.clone()
    x += m.a(m.norm(x))
    return x


def through_a_view(m, x, *_):
    x = x * 2
    y = m.a(m.norm(x))
    F.relu(x[:, 1:], inplace=True)
    return x + y


def branch(m, x, *_):
    return F.silu(m.a(hidden := m.norm(x))) * m.b(hidden)


def adding_in_place(layer, x, *tables):
    return x.add_(layer(x, *tables))


@each_way
@pytest.mark.parametrize("way", ["in the block", "through a view", "by the block's caller", "in a checkpoint"])
def test_a_norms_input_is_written(kernel_device, fuse, way):
    stock = Model({"through a view": through_a_view, "by the block's caller": branch}.get(way, in_the_block), 2)
    if way == "by the block's caller":
        stock.call = adding_in_place
    elif way == "in a checkpoint":
        stock.call = functools.partial(checkpoint, use_reentrant=False)
    patched, stock = twins(stock, kernel_device, fuse)
    for _ in range(3):
        assert_as_stock(patched, stock, run)


class Sometimes(Model):
    writes = False

    def forward(self, x, cos, sin):
        x = self.first(x)
        for layer in self.layers:
            if self.writes:
                x += layer(x, cos, sin)
            else:
                x = x + layer(x, cos, sin)
        return x


@each_way
def test_a_forward_that_writes_only_in_later_steps(kernel_device, fuse):
    patched, stock = twins(Sometimes(branch, 2), kernel_device, fuse)
    for writes in (False, False, True):
        patched.writes = stock.writes = writes
        assert_as_stock(patched, stock, run)


def writing_if_told(m, x, *_):
    x = x * 2
    y = m.a(m.norm(x))
    return getattr(x, m.method)(y)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_write_that_nothing_foretold_is_never_silent(kernel_device, is_checkpointed):
    """In a checkpoint autograd would not notice it."""
    stock = Model(writing_if_told, 1)
    stock.call = functools.partial(checkpoint, use_reentrant=False) if is_checkpointed else nn.Module.__call__
    stock.layers[0].method = "add"
    patched, stock = twins(stock, kernel_device, fuse=False)
    assert_as_stock(patched, stock, run)
    patched.layers[0].method = stock.layers[0].method = "add_"
    if not is_checkpointed:
        with pytest.raises(RuntimeError, match=r"(?s)inplace.*keeps its input.*patch it again"):
            run(patched).sum().backward()
        ours.patch(patched)
    assert_as_stock(patched, stock, run)


class GatedNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(32))

    def forward(self, x, gate):
        wide = x.float() * F.silu(gate.float())
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@each_way
def test_a_gate_is_written(kernel_device, fuse):
    def body(m, x, *_):
        gate = m.a(x)
        gate += m.norm(x, gate)
        return F.silu(gate) * m.b(x)

    stock = Model(body, 1)
    stock.layers[0].norm = GatedNorm()
    patched, stock = twins(stock, kernel_device, fuse)
    assert type(patched.layers[0].norm) is not GatedNorm
    for _ in range(2):
        assert_as_stock(patched, stock, run)


@each_way
@pytest.mark.parametrize("goes_backward", [True, False])
def test_a_model_that_does_not_write_makes_no_copy_after_its_first_step(kernel_device, fuse, goes_backward):
    patched, _ = twins(Model(lambda m, x, *_: x + branch(m, x), 2), kernel_device, fuse)
    x = torch.randn(3, 6, 32, device=kernel_device, dtype=torch.bfloat16, requires_grad=True)
    y = patched.layers[1](patched.layers[0](x, None, None), None, None)
    if goes_backward:
        y.sum().backward()
        x.data.add_(1), x.detach().add_(1)  # as an optimizer or a loader does, once the step is over
    del y
    with mock.patch.object(torch.Tensor, "clone", side_effect=AssertionError):
        assert patched.layers[0](x, None, None).requires_grad


@each_way
def test_a_frozen_model_makes_no_copy_even_outside_no_grad(kernel_device, fuse):
    patched, _ = twins(Model(lambda m, x, *_: x + branch(m, x), 1).requires_grad_(False), kernel_device, fuse)
    x = torch.randn(3, 6, 32, device=kernel_device, dtype=torch.bfloat16)
    first = patched.layers[0](x, None, None)
    with mock.patch.object(torch.Tensor, "clone", side_effect=AssertionError):
        assert torch.equal(patched.layers[0](x, None, None), first)
