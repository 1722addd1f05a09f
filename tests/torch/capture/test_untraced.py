"""A layer whose code cannot be traced is called as it is from the graph, unless that could change a result."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cupy_rmsnorm.torch as ours

from ...support.fusing import ADD, Model, assert_as_stock, fusions, inputs, needs_fusing, run, uneven

pytestmark = needs_fusing
shared = {"scale": 1.0}


class Layer(nn.Linear):
    """Its branch on a value stops any trace. `body` is the rest of its forward."""

    def __init__(self, body):
        super().__init__(32, 32)
        self.body, self.calls, self.scale = body, 0, 1.0

    def forward(self, x, *others):
        self.calls += 1
        return self.body(self, F.linear(x, self.weight, self.bias) if x.isfinite().all() else x, x, *others)


def usual(m, x, *_):
    total = x + m.a(x)
    return total + m.b(m.norm(total))


def pair(device, layer_body=lambda m, y, x: y, block_body=usual):
    stock = Model(block_body, layers=3)
    for block in stock.layers:
        block.a = Layer(layer_body)
    fused = copy.deepcopy(stock := uneven(stock, device, torch.float32))
    return fused, stock, ours.patch(fused, fuse="always")


def test_each_blocks_own_layer_runs_once_in_each_call(kernel_device, graphs):
    fused, stock, report = pair(kernel_device, lambda m, y, x: F.dropout(y, 0.2) * m.calls)
    for length in (6, 9, 4):
        assert_as_stock(fused, stock, run, length)
    assert [block.a.calls for block in fused.layers] == [3, 3, 3] and len(graphs) == 1
    assert report.share_fused == 8 / 9 and fusions(report)[ADD] and "was watched" in str(report)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in fused.modules())


def _sets_its_scale(m, y, x):
    m.scale = y.detach().mean()
    return y


def _adds_an_attribute(m, y, x):
    m.extra = y.detach().mean()
    return y


def _sets_a_global(m, y, x):
    shared["scale"] = y.detach().mean()
    return y


def _tells_the_layer(m, x, *_):
    m.a.scale = x.mean()
    return usual(m, x)


def _fills_a_list(m, x, *_):
    found = []
    return x + m.b(m.norm(x + m.a(x, found))) * found[0]


UNSAFE = {
    "the block reads what the layer sets": (_sets_its_scale, lambda m, x, *_: usual(m, x) * m.a.scale),
    "the same before it exists": (_adds_an_attribute, lambda m, x, *_: usual(m, x) * getattr(m.a, "extra", 1.0)),
    "the same through a global": (_sets_a_global, lambda m, x, *_: usual(m, x) * shared["scale"]),
    "the layer reads what the block sets": (lambda m, y, x: y * m.scale, _tells_the_layer),
    "the layer fills a list": (lambda m, y, x, found: found.append(y) or y, _fills_a_list),
    "it returns its input": (lambda m, y, x: x, usual),
    "it does not keep the rows": (lambda m, y, x: y.mean(1, keepdim=True), usual),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_where_that_is_not_safe_the_block_runs_its_own_forward(kernel_device, name):
    fused, stock, report = pair(kernel_device, *UNSAFE[name])
    for length in (6, 9):
        assert_as_stock(fused, stock, run, length)
    assert report.share_fused == 0, str(report)


def test_a_layer_that_writes_into_its_input(kernel_device):
    def body(m, x, *_):
        first = m.b(x)
        total = x + first
        return m.a(first) + m.norm(total) + first

    fused, stock, report = pair(kernel_device, lambda m, y, x: y + x.mul_(2), body)
    with torch.no_grad():
        for length in (6, 9):
            torch.testing.assert_close(run(fused, length), run(stock, length), rtol=1e-4, atol=1e-4)
    assert report.share_fused > 0.8


def test_a_result_of_another_kind_ends_the_graph(kernel_device):
    fused, stock, report = pair(kernel_device, lambda m, y, x: y if x.shape[1] == 6 else y[:, :1])
    for length in (6, 9, 6):
        assert_as_stock(fused, stock, run, length)
    assert "a has returned another kind of result" in str(report)


def test_the_same_where_the_block_cannot_start_afresh(kernel_device):
    layer_body = lambda m, y, x: y if x.shape[1] == 6 else y[:, :1]  # noqa: E731
    fused, stock, _ = pair(kernel_device, layer_body, lambda m, x, *_: F.dropout(usual(m, x), 0.2))
    run(fused)
    with pytest.raises(RuntimeError, match=r"another kind of result.*unfused from now on"):
        run(fused, 9)
    assert_as_stock(fused, stock, run, 9)


def test_a_call_that_is_itself_at_fault_makes_no_layer_suspect(kernel_device):
    model = uneven(Model(usual, layers=2), kernel_device, torch.float32)
    report = ours.patch(model, fuse="always")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model.layers[0](torch.ones(3, 6, 31, device=kernel_device), *inputs(model)[1:])
    run(model)
    assert report.share_fused == 1, str(report)
