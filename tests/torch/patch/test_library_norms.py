"""`patch` on other libraries' norm modules. Each class here has the name of one, and hides its arithmetic as they do.

tests/torch/test_real_libraries.py has the real ones, which need a GPU.
"""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cupy_rmsnorm.torch as ours

from ...support.fusing import ADD, BF16, assert_as_stock, fusions, needs_fusing, uneven

WIDTH = 32


def flas_formula(module, x, residual, prenorm):
    total = x.float() if residual is None else x.float() + residual
    y = (F.rms_norm(total, (WIDTH,), eps=module.eps) * module.weight).to(x.dtype)
    return (y, total.to(x.dtype)) if prenorm else y


def library_class(formula=flas_formula, name="RMSNorm"):
    """The class, and a list that gets the number of rows of each call that its own forward has taken."""
    calls = []

    def __init__(self):
        nn.Module.__init__(self)
        self.weight, self.bias, self.eps = nn.Parameter(torch.ones(WIDTH)), None, 1e-5

    def forward(self, x, residual=None, prenorm=False, residual_in_fp32=False):
        calls.append(x.shape[:-1].numel())
        return formula(self, x, residual, prenorm)

    forward.__module__ = home = "fla.modules.layernorm"
    return type(name, (nn.Module,), {"__init__": __init__, "forward": forward, "__module__": home}), calls


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.first, self.second, self.third, self.linear = kind(), kind(), kind(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        y, total = self.second(self.linear(self.first(x)), x, prenorm=True)
        return self.third(total + self.linear(y))


def model_of(kind, device):
    return uneven(nn.Sequential(Block(kind), Block(kind)), device)


def run(model):
    return model(torch.randn(7, WIDTH).to(model[0].linear.weight))


@pytest.mark.parametrize("fuse", [False, pytest.param("always", marks=needs_fusing)])
def test_they_run_on_our_kernels_after_one_probe_for_each_kind_of_call(kernel_device, fuse):
    kind, calls = library_class()
    report = ours.patch(patched := copy.deepcopy(stock := model_of(kind, kernel_device)), fuse=fuse)
    assert len(report.patched) == 6 and "in place of fla's kernels" in str(report)
    run(patched), run(patched)
    assert len(calls) == 2 and 7 not in calls
    assert_as_stock(patched, stock, run)
    assert not fuse or (fusions(report)[ADD] == 1 and report.share_fused == 1), str(report)
    ours.unpatch(patched)
    assert type(patched[0].first) is kind


def _rounds_the_total(module, x, residual, prenorm):
    return flas_formula(module, x if residual is None else x + residual, None, prenorm)


def _with_another_gradient(module, x, residual, prenorm):
    return flas_formula(module, x, None if residual is None else residual + (residual - residual.detach()), prenorm)


@pytest.mark.parametrize("formula", [_rounds_the_total, _with_another_gradient])
def test_a_version_that_differs_in_one_kind_of_call_keeps_its_own_kernels_there(kernel_device, formula, caplog):
    kind, calls = library_class(formula)
    ours.patch(patched := model_of(kind, kernel_device))
    with caplog.at_level(logging.WARNING, "cupy_rmsnorm"):
        run(patched)
    assert calls.count(7) == 2 and len(caplog.records) == 1 and "keeps its own kernels" in caplog.text


def test_a_setting_that_we_do_not_know_is_part_of_the_probe(kernel_device):
    kind, _ = library_class(lambda module, *given: flas_formula(module, *given) * module.factor)
    module, x = kind().to(kernel_device), torch.randn(7, WIDTH, device=kernel_device)
    module.factor = 1
    ours.patch(module)
    y = module(x)
    assert y.grad_fn.name() == "CupyNormBackward"
    module.factor = 2
    torch.testing.assert_close(module(x), 2 * y)


def test_a_layer_norm_is_taken_on_request_and_dropout_stays_the_librarys(kernel_device):
    assert "layer_norms=True would take it" in str(ours.patch(library_class(name="LayerNorm")[0]()))
    kind, calls = library_class()
    module, x = kind().to(kernel_device, BF16), torch.randn(7, WIDTH).to(kernel_device, BF16)
    module.drop = nn.Dropout(0.1)
    assert ours.patch(module).patched
    module(x), module.eval()(x)
    assert calls.count(7) == 1
