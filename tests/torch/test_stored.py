"""What users stored with earlier releases still opens, and gives the results that it gave."""

import io
import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours

from ..support import saved_models
from ..support.backends import installed
from ..support.torch_operations import needs_torchscript, scaled_mm

DATA = Path(__file__).parents[1] / "data"
sys.modules["tests.saved_models"] = saved_models  # the name by which the pickles know it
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
@needs_torchscript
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


def saved_by(version, monkeypatch):
    """It saved these on the CPU with torch 2.13. Each is a file's bytes, beside an input and the results."""
    monkeypatch.setattr("torch._scaled_mm", scaled_mm)
    with installed("emulator"):
        yield torch.load(DATA / f"saved_by_{version}.pt", weights_only=False)


@pytest.fixture
def saved(monkeypatch):
    yield from saved_by("0.2", monkeypatch)


@pytest.fixture
def saved_by_0_3(monkeypatch):
    yield from saved_by("0.3", monkeypatch)


def opened(data):
    return torch.load(io.BytesIO(data), weights_only=False)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="fusing needs torch 2.7")
def test_a_fused_model_still_fuses(saved):
    model = opened(saved["fused"])
    close(output_and_gradient(model, saved["x"]), tuple(saved["results"]["fused"]))
    assert type(model[0]) is saved_models.Block
    large = torch.ones(2, 1 << 16, 32)
    with torch.no_grad():
        model[0](large)
    assert "with the residual add" in [entry.note for entry in model[0]._cupy_rmsnorm_fusion.log]
    ours.unpatch(model)
    assert not [name for module in model.modules() for name in vars(module) if "cupy" in name or name == "forward"]
    close(output_and_gradient(model, saved["x"]), tuple(saved["results"]["fused"]))


def test_a_fused_models_report(saved):
    report = opened(saved["report"])
    assert [list(part) for part in (report.patched, report.left, report.fused, report.unfused)] == saved[
        "report_entries"
    ]
    assert all(entry.note.removeprefix("with ") in str(report) for entry in report.patched + report.fused)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch does not open programs that a later torch saved")
def test_exported_programs_with_the_newer_options(saved):
    assert ours.te  # importing it registers the block's operator
    program, block = (torch.export.load(io.BytesIO(saved[name])).module() for name in ("exported", "exported_block"))
    close(output_and_gradient(program, saved["x"]), tuple(saved["results"]["exported"]))
    close(block(saved["x"].bfloat16()), saved["results"]["exported_block"])


TE_OPTIONS = {"device": "cpu", "params_dtype": torch.bfloat16, "normalization": "RMSNorm"}


@pytest.mark.parametrize("name", ["mlp", "linear"])
def test_blocks_with_delayed_scalings_state(saved, name):
    if name == "mlp":
        fresh = ours.te.LayerNormMLP(32, 16, activation="swiglu", **TE_OPTIONS)
    else:
        fresh = ours.te.LayerNormLinear(32, 16, **TE_OPTIONS)
    fresh.load_state_dict(opened(saved[f"delayed_{name}_state"]))
    for block in (opened(saved[f"delayed_{name}"]), fresh):
        with ours.te.autocast(recipe=opened(saved["recipe"])):
            found = output_and_gradient(block, saved["x"].bfloat16())
        close(found, tuple(saved["results"][f"delayed_{name}"]))


def test_a_block_with_fp8_weights(saved):
    with ours.te.fp8_model_init():
        fresh = ours.te.LayerNormMLP(32, 16, activation="swiglu", **TE_OPTIONS).requires_grad_(False)
    fresh.load_state_dict(opened(saved["fp8_weights_state"]))
    for block in (opened(saved["fp8_weights"]), fresh):
        with ours.te.autocast():
            close(block(saved["x"].bfloat16()), saved["results"]["fp8_weights"])


def assert_gives_its_results(module, saved, name, dtype=torch.float32):
    close(output_and_gradient(module, saved["x"].to(dtype)), tuple(saved["results"][name]))


@pytest.mark.parametrize("name", ["group_norm", "te_norm"])
def test_the_modules_of_0_3(saved_by_0_3, name):
    if name == "group_norm":
        fresh = ours.GroupNorm(2, 4, post_activation="silu")
    else:
        fresh = ours.te.RMSNorm(32, zero_centered_gamma=True, device="cpu")
    fresh.load_state_dict(opened(saved_by_0_3[f"{name}_state"]))
    for module in (opened(saved_by_0_3[name]), fresh):
        assert_gives_its_results(module, saved_by_0_3, name)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="fusing needs torch 2.7")
@pytest.mark.parametrize("name", ["replayed", "always", "patched"])
def test_the_patched_models_of_0_3_and_their_reports(saved_by_0_3, name):
    """They were patched with cuda_graphs=True, with fuse="always", and with layer_norms and memory_efficient."""
    model, stock = opened(saved_by_0_3[name]), torch.nn.Sequential(saved_models.Block(), saved_models.Block())
    stock.load_state_dict(opened(saved_by_0_3[f"{name}_state"]))
    for each in (model, stock):
        assert_gives_its_results(each, saved_by_0_3, name)
    assert type(model[0].first_norm) is not torch.nn.RMSNorm
    ours.unpatch(model)
    assert not [name for module in model.modules() for name in vars(module) if "cupy" in name or name == "forward"]

    report = opened(saved_by_0_3[f"{name}_report"])
    entries = [list(part) for part in (report.patched, report.left, report.fused, report.unfused)]
    assert entries == saved_by_0_3[f"{name}_entries"]
    assert (report.share_fused, report.share_replayed) == (saved_by_0_3["results"][f"{name}_share_fused"], 0)
    assert all(entry.note in str(report) for entry in report.patched + report.fused + report.unfused)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="fusing needs torch 2.7")
@pytest.mark.parametrize(("home", "name"), [("_patch.capture.block", "Block"), ("apex", "_Function")])
def test_a_name_that_only_some_old_pickles_have(home, name):
    assert pickle.loads(f"ccupy_rmsnorm.torch.{home}\n{name}\n.".encode()).__name__ == name


def test_an_old_report_can_be_saved_again(saved_by_0_3):
    report = opened(saved_by_0_3["always_report"])
    again = pickle.loads(pickle.dumps(report))
    assert again.fused and str(again) == str(report) and b"Ledger" not in pickle.dumps(report)


@pytest.mark.parametrize("block", ["mlp", "linear"])
@pytest.mark.parametrize("kind", ["frozen", "trained"])
def test_both_kinds_of_fp8_weights_of_0_3(saved_by_0_3, kind, block):
    """Those made under `fp8_model_init` were frozen, and those made under `quantized_model_init` could be trained."""
    name = f"{kind}_{block}"
    with ours.te.quantized_model_init():
        if block == "mlp":
            fresh = ours.te.LayerNormMLP(32, 16, activation="swiglu", **TE_OPTIONS)
        else:
            fresh = ours.te.LayerNormLinear(32, 16, **TE_OPTIONS)
    fresh.load_state_dict(state := opened(saved_by_0_3[f"{name}_state"]))
    loaded = opened(saved_by_0_3[name])
    close(loaded.state_dict(), state, rtol=0, atol=0)
    assert all(each.requires_grad == (kind == "trained") for each in loaded.parameters())
    for each in (loaded, fresh):
        with ours.te.autocast():
            assert_gives_its_results(each, saved_by_0_3, name, torch.bfloat16)
    if block == "linear":
        close(loaded.weight.get_high_precision_init_val(), state["weight"], rtol=0.07, atol=1e-4)


def test_delayed_scalings_state_of_0_3(saved_by_0_3):
    fresh = ours.te.LayerNormMLP(32, 16, activation="swiglu", **TE_OPTIONS)
    fresh.load_state_dict(opened(saved_by_0_3["delayed_mlp_state"]))
    for block in (opened(saved_by_0_3["delayed_mlp"]), fresh):
        with ours.te.autocast(recipe=opened(saved_by_0_3["recipe"])):
            assert_gives_its_results(block, saved_by_0_3, "delayed_mlp", torch.bfloat16)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch does not open programs that a later torch saved")
def test_the_exported_programs_of_0_3(saved_by_0_3):
    assert ours.te  # importing it registers the block's operator
    names = "exported", "exported_block"
    program, block = (torch.export.load(io.BytesIO(saved_by_0_3[name])).module() for name in names)
    assert_gives_its_results(program, saved_by_0_3, "exported")
    close(block(saved_by_0_3["x"].bfloat16()), saved_by_0_3["results"]["exported_block"])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch does not open programs that a later torch saved")
@pytest.mark.parametrize(("name", "results"), [("traced", "exported"), ("scripted", "scripted")])
@needs_torchscript
def test_the_torchscript_of_0_3(saved_by_0_3, name, results):
    assert_gives_its_results(torch.jit.load(io.BytesIO(saved_by_0_3[name])), saved_by_0_3, results)


@needs_torchscript
def test_a_module_of_0_1_can_be_scripted():
    """TorchScript sees only an instance's own attributes, and 0.1's have no `axis`."""
    saved = torch.load(DATA / "saved_by_0.1.pt", weights_only=False)
    for name in ("RMSNorm", "LayerNorm"):
        close(torch.jit.script(saved["modules"][name])(saved["x"]), saved["outputs"][name])
