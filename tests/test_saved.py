"""What users stored with earlier releases still opens, and gives the results that it gave."""

import io
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours

from .backends import installed

DATA = Path(__file__).with_name("data")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["formula", "emulator"])
def programs(request):
    """Version 0.1 saved these on the CPU with torch 2.13, with an input and each one's results."""
    if torch.__version__ < "2.13":
        pytest.skip("torch does not open programs that a later torch saved")
    with installed(request.param):
        yield torch.load(DATA / "programs_by_0.1.pt", weights_only=False)


def output_and_gradient(module, x):
    x = x.clone().requires_grad_()
    y = module(x)
    return y, torch.autograd.grad(y.sin().sum(), x)[0]


def test_modules_and_state_dicts():
    """The file has modules pickled whole, their state dicts, an input and their outputs."""
    saved = torch.load(DATA / "saved_by_0.1.pt", weights_only=False)
    fresh = {
        "RMSNorm": ours.RMSNorm(16, bias=True, weight_offset=1.0, rounding="before_weight"),
        "LayerNorm": ours.LayerNorm(16),
        "FusedRMSNorm": ours.apex.FusedRMSNorm(16),
        "MixedFusedLayerNorm": ours.apex.MixedFusedLayerNorm(16),
        "LayerNormMLP": ours.LayerNormMLP(16, 8, activation="swiglu", device="cpu"),
        "patched": torch.nn.RMSNorm(16, 1e-5),
    }
    assert fresh.keys() == saved["modules"].keys()
    for name, module in fresh.items():
        module.load_state_dict(saved["states"][name], strict=True)
        for each in (module, saved["modules"][name]):
            close(each(saved["x"]), saved["outputs"][name])
    assert type(saved["modules"]["patched"]) is not torch.nn.RMSNorm


def test_exported_programs(programs):
    block, fp8 = (torch.export.load(io.BytesIO(programs[name])).module() for name in ("exported", "exported_fp8"))
    close(output_and_gradient(block, programs["x"]), tuple(programs["results"]["block"]))
    close(block(programs["x"][:3]), programs["results"]["block"][0][:3])
    close(fp8(programs["x"]), programs["results"]["fp8"])
    plain = torch.export.load(io.BytesIO(programs["exported"])).run_decompositions(ours.decompositions())
    assert "cupy_rmsnorm" not in plain.graph_module.code
    close(plain.module()(programs["x"]), programs["results"]["block"][0])


@pytest.mark.parametrize(("name", "results"), [("traced", "block"), ("scripted", "scripted")])
def test_torchscript(programs, name, results):
    module = torch.jit.load(io.BytesIO(programs[name]))
    close(output_and_gradient(module, programs["x"]), tuple(programs["results"][results]))


def test_a_graph_that_names_the_backward_operator(programs):
    close(programs["backward_graph"](programs["x"]), programs["results"]["backward_graph"])


def test_a_patched_model_and_its_report(programs):
    model, report = programs["patched"], programs["report"]
    close(output_and_gradient(model, programs["x"]), tuple(programs["results"]["patched"]))
    assert str(report) == programs["report_text"] and [entry.name for entry in report.patched] == ["0", "2"]
    ours.unpatch(model)
    assert type(model[0]) is torch.nn.RMSNorm
    close(output_and_gradient(model, programs["x"]), tuple(programs["results"]["patched"]))
