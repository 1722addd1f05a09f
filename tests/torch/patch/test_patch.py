"""patch and unpatch, on small modules of our own."""

import copy
import functools
import gc
import logging
import os
import pickle
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo import utils as dynamos_utils
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close as close
from transformers.activations import ACT2FN

import cupy_rmsnorm.torch as ours

from ...support.torch_operations import needs_torchscript, results

BF16, F32 = torch.bfloat16, torch.float32


def xhat(x, eps=1e-6):
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


class Scaler(torch.nn.Module):
    """An RMSNorm that is not named like one."""

    def __init__(self):
        super().__init__()
        self.gamma, self.tiny = torch.nn.Parameter(torch.randn(64)), 1e-6

    def forward(self, states):
        return self.gamma * xhat(states, self.tiny).to(states.dtype)


def norm_with(forward, **attributes):
    module = type("RMSNorm", (Scaler,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def is_on_kernels(y):
    return y.grad_fn.name() == "CupyNormBackward"


def all_reduced(self, x):
    variance = x.float().square().mean(-1, keepdim=True)
    dist.all_reduce(variance)
    return self.gamma * (x * torch.rsqrt(variance + self.tiny)).to(x.dtype)


def counting(self, x):
    self.calls = 1
    return Scaler.forward(self, x)


class Identity(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: x.clone())


plain, ONE, SEEN, FLAGS = Scaler.forward, torch.ones(()), [], types.SimpleNamespace(doubles=False)
# A forward, and a word of the reason for leaving it.
IMPOSTORS = {
    "centred": (lambda self, x: plain(self, x - x.mean(-1, keepdim=True)), "layer_norms=True"),
    "eps outside the root": (
        lambda self, x: self.gamma * (x / (x.float().square().mean(-1, keepdim=True).sqrt() + 1e-6)).to(x.dtype),
        "does not compute",
    ),
    "twice its eps": (lambda self, x: self.gamma * xhat(x, 2 * self.tiny).to(x.dtype), "does not compute"),
    "clamped far out": (lambda self, x: plain(self, x.clamp(-6e4, 6e4)), "clamp"),
    "nan_to_num": (lambda self, x: plain(self, x).nan_to_num(), "nan_to_num"),
    "a guard": (lambda self, x: plain(self, x) if x.isfinite().all() else x, "isfinite"),
    "a guard on the variance": (lambda self, x: plain(self, x) if x.square().sum().item() else x, "item"),
    "a collective": (all_reduced, "all_reduce"),
    "a collective if there are ranks": (
        lambda self, x: (all_reduced if dist.is_initialized() else plain)(self, x),
        "is_initialized",
    ),
    "dropout": (lambda self, x: F.dropout(plain(self, x), 1e-9, self.training), "dropout"),
    "another result in eval": (lambda self, x: plain(self, x) * (1 if self.training else 2), "mode"),
    "detached rstd": (lambda self, x: self.gamma * (x * (xhat(x) / x).detach()).to(x.dtype), "detach"),
    "its own backward": (lambda self, x: plain(self, Identity.apply(x)), "autograd"),
    "narrow sums": (lambda self, x: self.gamma * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)), "rounds"),
    "fused add": (lambda self, x, residual=None: plain(self, x if residual is None else x + residual), "not compute"),
    "channels first": (lambda self, x: self.gamma[:, None] * xhat(x.mT).mT.to(x.dtype), "mT"),
    "a scalar of its own": (lambda self, x: plain(self, x) * self.gain, "gain"),
    "a global tensor": (lambda self, x: plain(self, x) * ONE, "neither its input nor its own"),
    "a faint extra term": (lambda self, x: plain(self, x) + 1e-30 * x, "one addition more"),
    "long inputs": (lambda self, x: plain(self, x) * (2 if x.shape[-2] > 4096 else 1), "size"),
    "many elements": (lambda self, x: plain(self, x) * (2 if x.numel() // 64 > 4096 else 1), "size"),
    "the first tokens": (lambda self, x: plain(self, x[:, :4096]), "indexing"),
    "another result on a GPU": (lambda self, x: plain(self, x) * (2 if x.device.type == "cuda" else 1), "not compute"),
    "the grad mode": (lambda self, x: plain(self, x) * (1 if torch.is_grad_enabled() else 2), "is_grad_enabled"),
    "the environment": (lambda self, x: plain(self, x) * (2 if os.getenv("DOUBLE") else 1), "getenv"),
    "a helper of Dynamo's": (lambda self, x: plain(self, x) * (2 if dynamos_utils.istype(x, int) else 1), "istype"),
    "an attribute that it sets": (counting, "calls"),
    "a list that it fills": (lambda self, x: SEEN.append(1) or plain(self, x), "outside it"),
    "its input, in place": (
        lambda self, x: self.gamma * x.mul_(torch.rsqrt(x.square().mean(-1, True) + 1e-6)),
        "writes",
    ),
}


@pytest.mark.parametrize("name", IMPOSTORS)
def test_an_impostor_is_left_alone(name):
    forward, reason = IMPOSTORS[name]
    module = norm_with(forward, gain=torch.nn.Parameter(torch.ones(())))
    original, state, attributes = type(module), torch.random.get_rng_state(), set(vars(module))
    report = ours.patch(module)
    assert type(module) is original and not report.patched and reason in report.left[0].note in str(report)
    assert torch.equal(state, torch.random.get_rng_state()) and set(vars(module)) == attributes


def test_a_garbage_collection_is_not_held_against_a_forward():
    enough_to_start_one = 2 * gc.get_threshold()[0]

    def forward(self, x):
        [[] for _ in range(enough_to_start_one)]
        return plain(self, x)

    gc.callbacks.append(callback := logging.getLogger("quiet").debug)
    try:
        assert ours.patch(norm_with(forward)).patched and gc.isenabled()
    finally:
        gc.callbacks.remove(callback)


def test_the_report_lists_what_is_named_like_a_norm_or_nearly_is_one():
    classes = [type(name, (torch.nn.Identity,), {}) for name in ("LayerNorm2d", "SimpleNorm2d", "Normalize")]
    narrow = type("Gain", (Scaler,), {"forward": IMPOSTORS["narrow sums"][0]})
    report = ours.patch(torch.nn.ModuleList([each() for each in (*classes, narrow, torch.nn.GELU)]))
    assert [entry.class_name for entry in report.left] == ["LayerNorm2d", "SimpleNorm2d", "Gain"]


# A forward, and the shape and dtype of an input that it treats differently.
EXCEPTIONS = {
    "channels first at rank 4": (
        lambda self, x: self.gamma.view(-1, 1, 1) * x if x.ndim == 4 else plain(self, x),
        (2, 64, 64, 64),
        F32,
    ),
    "one token": (lambda self, x: plain(self, x).squeeze(-2) if x.shape[-2] == 1 else plain(self, x), (2, 1, 64), F32),
    "a bare squeeze": (lambda self, x: plain(self, x).squeeze(), (1, 5, 64), F32),
    "rank 6": (lambda self, x: plain(self, x) * (1 + (x.ndim > 5)), (2, 2, 2, 2, 2, 64), F32),
    "float16 with a float32 weight": (
        lambda self, x: plain(self, x) * (1 + (x.dtype == torch.float16 != self.gamma.dtype)),
        (5, 64),
        torch.float16,
    ),
    "float64, which it narrows": (plain, (5, 64), torch.float64),
    "a width that broadcasts": (plain, (5, 1), F32),
}


@pytest.mark.parametrize("name", EXCEPTIONS)
def test_a_call_that_no_probe_vouches_for_gets_the_modules_own_forward(kernel_device, name):
    forward, shape, dtype = EXCEPTIONS[name]
    module, x = norm_with(forward).to(kernel_device), torch.randn(shape, dtype=dtype, device=kernel_device)
    assert ours.patch(module).patched
    for _ in range(2):
        assert is_on_kernels(module(torch.randn(2, 5, 64, device=kernel_device)))
        close(module(x), forward(module, x), rtol=0, atol=0)


class Adjustable(torch.nn.Module):
    class_factor = 1

    def __init__(self):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.randn(64)), 1e-6
        self.with_scale, self.group_size, self.config = True, 64, types.SimpleNamespace(factor=1)

    def normalised(self, x):
        return xhat(x.unflatten(-1, (-1, self.group_size)), self.eps).flatten(-2)

    def forward(self, x):
        y = self.normalised(x) * self.class_factor * self.config.factor * (2 if FLAGS.doubles else 1)
        y = y * self.weight.float() if self.with_scale and self.weight is not None else y
        return (y + self.bias if hasattr(self, "bias") else y).to(x.dtype)


def as_plain_attribute(module, name="weight"):
    weight = getattr(module, name).detach().requires_grad_()
    delattr(module, name)
    setattr(module, name, weight)


# Each takes the module and a setattr that is undone after the test.
CHANGES = {
    "eps": lambda m, put: put(m, "eps", 0.5),
    "a flag": lambda m, put: put(m, "with_scale", False),
    "the group size": lambda m, put: put(m, "group_size", 16),
    "a configuration": lambda m, put: put(m.config, "factor", 3),
    "a class attribute": lambda m, put: put(Adjustable, "class_factor", 3),
    "a global": lambda m, put: put(FLAGS, "doubles", True),
    "a method": lambda m, put: put(Adjustable, "normalised", lambda self, x: x),
    "forward": lambda m, put: put(Adjustable, "forward", lambda self, x: 3 * x),
    "a bias added": lambda m, put: setattr(m, "bias", torch.nn.Parameter(torch.ones_like(m.weight))),
    "the weight taken away": lambda m, put: setattr(m, "weight", None),
    "a weight of another shape": lambda m, put: setattr(m, "weight", torch.nn.Parameter(m.weight[:1].detach())),
    "a weight that is no parameter": lambda m, put: as_plain_attribute(m),
    "pruning": lambda m, put: prune.l1_unstructured(m, "weight", 0.5),
    "a parametrization": lambda m, put: parametrize.register_parametrization(m, "weight", torch.nn.Tanh()),
}


@pytest.mark.parametrize("is_before", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_before_or_after_patching_counts(kernel_device, monkeypatch, name, is_before):
    module, x = Adjustable().to(kernel_device), torch.randn(5, 64, device=kernel_device, requires_grad=True)
    stock = copy.deepcopy(module)
    if not is_before:
        assert ours.patch(module).patched and is_on_kernels(module(x)) and is_on_kernels(module(x))
    for each in (module, stock):
        CHANGES[name](each, monkeypatch.setattr)
    if is_before:
        ours.patch(module)

    def everything(each):
        leaves = [x, *each.parameters(), *[each.weight] * (name == "a weight that is no parameter")]
        return results(lambda x, *_: each(x), leaves)

    for _ in range(2):
        close(everything(module), everything(stock), atol=1e-4, rtol=1e-4)
    if name in ("eps", "a flag", "a bias added", "a weight that is no parameter", "pruning"):
        assert is_on_kernels(module(x))
    ours.unpatch(module)
    close(module(x), stock(x), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["eps", "a flag", "a global"])
def test_a_change_reaches_compiled_code(kernel_device, monkeypatch, name):
    torch.compiler.reset()
    module, x = Adjustable().to(kernel_device), torch.randn(5, 64, device=kernel_device)
    ours.patch(module)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), module(x))
    CHANGES[name](module, monkeypatch.setattr)
    close(compiled(x), Adjustable.forward(module, x))


def test_a_setting_that_keeps_changing_ends_the_probing(kernel_device, caplog):
    module, x = Scaler().to(kernel_device), torch.randn(5, 64, device=kernel_device)
    ours.patch(module)
    for step in range(20):
        module.tiny = 0.0123 * step
        close(y := module(x), plain(module, x))
    assert not is_on_kernels(y) and caplog.text.count("keeps changing") == 1


def test_parameters_that_zero_3_has_taken_away(kernel_device):
    module, x = Scaler().to(kernel_device), torch.randn(5, 64, device=kernel_device)
    whole, module.gamma.ds_shape = module.gamma.data, module.gamma.shape
    module.gamma.data = whole.new_empty(0)
    assert "no weight" not in ours.patch(module).patched[0].note
    module.gamma.data = whole
    close(y := module(x), plain(module, x))
    assert is_on_kernels(y)


def test_off_the_gpu_and_under_fx_it_runs_its_own_forward():
    module, x = Scaler(), torch.randn(5, 64, dtype=BF16)
    assert ours.patch(module).patched and module(x).grad_fn.name() == "MulBackward0"
    for traced in (torch.fx.symbolic_trace(module), torch.fx.symbolic_trace(torch.nn.Sequential(module))):
        close(traced(x), plain(module, x), rtol=0, atol=0)


class Scriptable(Scaler):
    def forward(self, x: torch.Tensor, gate: torch.Tensor | None = None) -> torch.Tensor:
        y = F.rms_norm(x.float(), [64], self.gamma.float(), self.tiny)
        return (y if gate is None else y * F.silu(gate.float())).to(x.dtype)


class MakesItsActivation(Scriptable):
    def forward(self, x, gate):
        wide = x.float()
        y = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.tiny) * self.gamma
        return (y * ACT2FN["swish"](gate.float())).to(x.dtype)


def test_a_forward_that_makes_and_drops_a_module_after_dynamo_has_run(kernel_device):
    """Dynamo then keeps a weak reference to every new module, and its callback runs inside the forward."""
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    assert ours.patch(MakesItsActivation().to(kernel_device)).patched


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_what_scripted_before_still_does(kernel_device):
    model = torch.nn.Sequential(Scriptable(), torch.nn.RMSNorm(64)).to(kernel_device)
    x, patched = torch.randn(5, 64, device=kernel_device), ours.patch(model).patched
    close(torch.jit.script(model)(x), model(x))
    assert patched[0].name == "0" and is_on_kernels(model[0](x))


def test_a_module_keeps_everything_but_its_forward(kernel_device):
    model, bystander = (
        torch.nn.Sequential(Scaler(), torch.nn.RMSNorm(64, 1e-5), torch.nn.GELU()).to(kernel_device),
        Scaler(),
    )
    original, calls, x = copy.deepcopy(model), [], torch.randn(5, 64, device=kernel_device)
    parameters, hook = list(model.parameters()), model[0].register_forward_hook(lambda *_: calls.append(1))
    with torch.inference_mode(), torch.autocast(kernel_device):
        assert ours.patch(model) == ours.patch(model)
    assert [entry.name for entry in ours.patch(model).patched] == ["0", "1"]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert isinstance(model[0], Scaler) and type(bystander) is Scaler
    assert repr(model[0]) == "Scaler(patched by cupy_rmsnorm)" and repr(model).count("patched") == 2
    assert model[0](states=x).grad_fn.name() == "CupyNormBackward" and calls == [1]
    hook.remove()
    for _ in range(3):  # so that the module remembers the call
        close(model(x), original(x))
    with torch.no_grad():
        assert not model(x).requires_grad
    model[0].tiny = original[0].tiny = 0.5
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
        close(each(x), original(x))
    assert pickle.loads(pickle.dumps(model))[0](x).grad_fn.name() == "CupyNormBackward"
    ours.unpatch(model)
    assert [type(module) for module in model] == [type(module) for module in original]
    assert vars(model[0]).keys() == vars(original[0]).keys()


def keep_in_an_attribute(module):
    """As accelerate does. Each of these returns what takes the wrapper off again."""
    module._old_forward = module.forward
    module.forward = functools.partial(lambda module, x: module._old_forward(x), module)
    return lambda: setattr(module, "forward", vars(module).pop("_old_forward"))


def keep_in_a_registry(module):
    """As diffusers does."""
    reference = types.SimpleNamespace(forward=module.forward)
    module._hooks = types.SimpleNamespace(module=module, references=[reference])
    module.forward = functools.partial(lambda module, x: reference.forward(x), module)
    return lambda: setattr(module, "forward", reference.forward)


def keep_in_a_closure(module):
    inner = module.forward
    module.forward = lambda x: inner(x)
    return lambda: setattr(module, "forward", inner)


@pytest.mark.parametrize("wrap", [keep_in_an_attribute, keep_in_a_registry, keep_in_a_closure])
@pytest.mark.parametrize("order", ["PWRU", "PWUR", "WPRU", "WPUR", "WRPU"])
def test_a_forward_that_is_bound_on_the_instance(kernel_device, wrap, order):
    """The steps are Patch, Wrap, Remove the wrapper and Unpatch."""
    module, x, removers = Scaler().to(kernel_device), torch.randn(5, 64, device=kernel_device), []
    steps = {"P": ours.patch, "U": ours.unpatch, "W": lambda m: removers.append(wrap(m)), "R": lambda _: removers[0]()}
    for done in range(1, 5):
        steps[order[done - 1]](module)
        close(y := module(x), plain(module, x))
        assert is_on_kernels(y) == ("P" in order[:done] and "U" not in order[:done])


def test_a_forward_that_was_replaced_is_left():
    module = torch.nn.RMSNorm(64)
    module.forward = torch.relu
    assert ours.patch(module).left[0].note.startswith("its forward has been replaced by `")
