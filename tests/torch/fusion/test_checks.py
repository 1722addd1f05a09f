"""Each check of the fusion pass, with a block or a fault that only that check stops."""

import logging

import pytest
import torch
import torch.nn.functional as F

from cupy_rmsnorm.torch._fusion import calls, inductor
from cupy_rmsnorm.torch._recognise.agreement import agree

from ...support.fusing import ADD, MODULATION, SWIGLU, assert_as_stock, fusions, needs_fusing, pair, run, whole

pytestmark = needs_fusing
F32 = torch.float32


def written_later(m, x, *_):
    """Stock saves 1 + scale, and the kernels would save the scale."""
    scale = m.a(x)
    y = m.norm(x) * (1 + scale)
    return m.b(y) + scale.view(-1).mul_(2).view(x.shape)


def written_through_a_view(m, x, *_):
    scale = m.a(x)
    factor = 1 + scale
    y = m.norm(x)
    scale[:, 1:].zero_()
    return y * factor


def laid_out_otherwise(m, x, *_):
    """A product takes its first operand's layout, which the view counts on."""
    factor = 1 + m.a(x.transpose(0, 1)).transpose(0, 1)
    return (factor * m.norm(x)).transpose(0, 1).view(-1, 32).view(-1, 3, 32).transpose(0, 1).contiguous()


def reshaped_in_place(m, x, *_):
    """Afterwards the example of the scale is one for each sample, and the graph's is one for each token."""
    scale = m.a(x[:, 0])
    y = m.norm(x[:, :3]) * (1 + scale)
    scale.unsqueeze_(1)
    return x + y.sum(1, keepdim=True) + scale


def split_by_a_length(m, x, cos, sin):
    y = m.norm(x).view(3, x.shape[1], cos.shape[0] // 3, -1)
    return F.silu(y).flatten(2)


CASES = {
    written_later: "written in place afterwards",
    written_through_a_view: "a write in place comes in between",
    laid_out_otherwise: "lay the result out otherwise",
    reshaped_in_place: "changes a tensor's shape in place",
    split_by_a_length: "a size that can change",
}


@pytest.mark.parametrize("body", CASES, ids=lambda body: body.__name__)
def test_a_rewrite_that_is_refused(kernel_device, body):
    fused, stock, report = pair(body, kernel_device, F32)
    for length in (6, 12):
        assert_as_stock(fused, stock, run, length)
    assert not report.fused and CASES[body] in str(report), str(report)


def test_a_write_into_an_argument_that_may_be_another_argument(kernel_device):
    def body(m, x, scale, same):
        factor = 1 + scale
        y = m.norm(x)
        same.zero_()
        return y * factor

    fused, stock, report = pair(body, kernel_device, F32, layers=1)
    x = torch.randn(3, 6, 32, device=kernel_device)
    with torch.no_grad():
        fused(x, torch.ones_like(x), torch.ones_like(x))
        found, wanted = (model(x, scale := torch.ones_like(x), scale[:]) for model in (fused, stock))
    torch.testing.assert_close(found, wanted)
    assert MODULATION not in fusions(report)


def test_a_write_into_a_copy_stops_nothing(kernel_device):
    def body(m, x, *_):
        total = x + m.a(x)
        rows = m.norm(total).view(-1, 32)[torch.arange(3, device=x.device)]
        return total + rows.mul_(2).sum()

    fused, stock, report = pair(body, kernel_device, F32)
    assert_as_stock(fused, stock, run)
    assert ADD in fusions(report)


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.06), (F32, 3e-4)])
def test_the_probe_sees_a_gradient_that_is_slightly_wrong(kernel_device, monkeypatch, dtype, error):
    backward = calls.Activation.backward
    monkeypatch.setattr(calls.Activation, "backward", lambda *a: [each * (1 + error) for each in backward(*a)])
    fused, stock, report = pair(whole, kernel_device, dtype)
    assert_as_stock(fused, stock, run)
    assert SWIGLU not in fusions(report) and "other gradients" in str(report)


def test_results_agree_if_a_few_round_the_other_way_but_not_if_one_is_far_off():
    wanted = torch.linspace(1, 2, 1000)

    def changed(count, factor):
        return torch.cat([wanted[:count] * factor, wanted[count:]])

    assert agree(changed(5, 1.004), wanted)
    assert not agree(changed(15, 1.004), wanted) and not agree(changed(1, 1.2), wanted)
    assert not agree(changed(1, torch.nan), wanted)


def test_inductors_caches_know_the_pass_by_the_source_and_by_earlier_passes(tmp_path, monkeypatch):
    class Earlier:
        def __init__(self, uuid):
            self.uuid = lambda: uuid

    def uuid(source, earlier=None):
        (tmp_path / "rule.py").write_text(source)
        inductor._digest.cache_clear()
        return inductor._Pass(earlier).uuid()

    monkeypatch.setattr(inductor, "_SOURCE", tmp_path)
    found = [uuid("a"), uuid("b"), uuid("a", Earlier(1)), uuid("a", Earlier(2))]
    assert len(set(found)) == 4 and uuid("a") == found[0] and uuid("a", lambda graph: None) is None
    inductor._digest.cache_clear()


def test_the_log_shows_each_graph_before_and_after(kernel_device, caplog):
    with caplog.at_level(logging.DEBUG, "cupy_rmsnorm"):
        run(pair(whole, kernel_device)[0])
    before, after = (record.message for record in caplog.records if record.message.startswith("the graph"))
    assert "silu" in before and "calls.activation]" not in before and "calls.activation]" in after
