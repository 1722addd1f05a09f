"""Where torch lacks something or is set up in another way, a fused model still gives stock's results."""

import warnings

import pytest
import torch
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours

from ...support.fusing import assert_as_stock, needs_fusing, pair, run, whole

pytestmark = needs_fusing
SETTINGS = {
    "install_free_tensors": True,
    "verify_correctness": True,
    "inline_inbuilt_nn_modules": False,
    "guard_nn_modules": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "error_on_recompile": True,
    "recompile_limit": 0,
    "force_parameter_static_shapes": False,
    "capture_scalar_outputs": True,
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_of_dynamos_changes_nothing(kernel_device, name):
    if not hasattr(torch._dynamo.config, name):
        pytest.skip("this torch has no such setting")
    with torch._dynamo.config.patch({name: SETTINGS[name]}):
        fused, stock, report = pair(whole, kernel_device, torch.float32)
        assert_as_stock(fused, stock, run)
        assert getattr(torch._dynamo.config, name) == SETTINGS[name]
    assert report.share_fused == 1, str(report)


@pytest.mark.parametrize(
    "name",
    [
        "torch._C._dynamo.eval_frame._debug_get_cache_entry_list",
        "torch._C._dynamo.eval_frame.get_eval_frame_callback",
        "torch._dynamo.maybe_mark_dynamic",
        "torch._dynamo.variables.misc.LoggingLoggerVariable",
        "torch._C._get_math_sdp_enabled",
    ],
)
def test_without_a_private_name_the_blocks_run_unfused_and_the_report_says_why(kernel_device, monkeypatch, name):
    monkeypatch.delattr(name)
    fused, stock, report = pair(whole, kernel_device, torch.float32)
    for _ in range(2):
        assert_as_stock(fused, stock, run)
    assert report.share_fused == 0 and name.rpartition(".")[2] in str(report), str(report)


def test_a_warning_about_dynamos_settings_does_not_reach_the_user(kernel_device, monkeypatch):
    from cupy_rmsnorm.torch._capture import dynamo

    pinned = dynamo._pinned
    monkeypatch.setattr(dynamo, "_pinned", lambda *given: warnings.warn("old", stacklevel=1) or pinned(*given))
    fused, _, report = pair(whole, kernel_device, layers=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "old")
        run(fused)
    assert report.share_fused == 1, str(report)


def test_a_block_runs_once_where_dynamo_skips_its_frame(kernel_device, monkeypatch):
    """Some versions do so while any thread is in a dispatch mode. A second run would update a cache twice."""
    runs = []
    fused, _, report = pair(lambda m, *given: runs.append(1) or whole(m, *given), kernel_device, layers=1)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    run(fused)
    assert len(runs) == 1 and "set to skip its forward" in str(report)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="it cannot trace the prepared calls")
def test_compiled_autograd_traces_the_backward_of_an_eager_forward(kernel_device):
    x, weight = (torch.randn(shape, device=kernel_device, requires_grad=True) for shape in ((4, 16), (16,)))
    wanted = torch.autograd.grad(torch.nn.functional.rms_norm(x, (16,), weight, 1e-6).sin().sum(), (x, weight))
    loss = ours.rms_norm(x, (16,), weight, 1e-6).sin().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    close((x.grad, weight.grad), wanted)
