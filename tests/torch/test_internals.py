"""Each private name of torch's is still there, also where its loss would only make us slower or fuse less."""

import ast
import functools
import gc
import importlib
import inspect
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from cupy_rmsnorm.torch._capture import dynamo
from cupy_rmsnorm.torch._capture import internals as of_capture
from cupy_rmsnorm.torch._dispatch import checkpoints, internals
from cupy_rmsnorm.torch._fusion import internals as of_fusion

from ..support.fusing import needs_fusing

FILES = [*Path(internals.__file__).parents[1].glob("*/*internals.py"), Path(dynamo.__file__)]
TREE = ast.parse("\n".join(path.read_text("utf-8") for path in FILES))
# The first version of torch that has it, for what is used only from then on.
SINCE = {"is_exporting": "2.7", "get_eval_frame_callback": "2.7", "ScalingType": "2.16", "SwizzleType": "2.16"}
SINCE |= {"_get_fp32_precision_getter": "2.9"}


def dotted_names():
    """Every torch.a.b in those files, and everything that they import from torch."""
    for node in ast.walk(TREE):
        if isinstance(node, ast.Attribute) and (text := ast.unparse(node)).replace(".", "").isidentifier():
            if text.startswith("torch.") and not text.startswith("torch.ops.symm_mem."):  # test_distributed has these
                yield text
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def resolved(name):
    found = torch
    for number, part in enumerate((parts := name.split("."))[1:], 2):
        found = getattr(found, part) if hasattr(found, part) else importlib.import_module(".".join(parts[:number]))
    return found


def test_every_name_that_is_written_out():
    names = {name for name in dotted_names() if torch.__version__ >= SINCE.get(name.rpartition(".")[2], "2.6")}
    assert len(names) > 50
    for name in names:
        if torch.version.cuda or "._cuda_" not in name:
            resolved(name)


def test_the_short_cuts_that_have_a_slower_stand_in():
    guards = torch._C._dynamo.guards
    assert callable(guards.TensorGuards) and callable(guards._empty_strided_cuda)
    assert not inspect.isfunction(internals.guard_for([torch.ones(2)], [[2]], [[1]]))

    class Function(torch.autograd.Function):
        backward = staticmethod(lambda ctx, dy: dy)

    assert inspect.isbuiltin(internals.direct_apply(Function)) and Function._backward_cls.apply is Function.backward
    assert isinstance(torch.ops.cupy_rmsnorm.run.default._op, functools.partial)
    if torch.version.cuda:
        assert callable(torch._C._cuda_getDevice) and callable(torch._C._cuda_getCurrentRawStream)


@needs_fusing
@pytest.mark.parametrize("cause", ["a reset", "a class that dies"])
def test_guards_lapse(cause):
    kinds = [type("Settings", (), {"scale": 2})]
    function = eval("lambda x, kind: x * kind.scale")  # with code of its own, and so with no earlier trace
    torch.compile(function, backend="eager")(torch.ones(2), kinds[0])
    guards = dynamo.Guards(function)
    assert not guards.have_lapsed()
    torch.compiler.reset() if cause == "a reset" else kinds.clear()
    gc.collect(), gc.collect()
    assert guards.have_lapsed()


def test_the_attributes_of_modules_and_tensors():
    module = torch.nn.Linear(1, 1)
    assert {*internals.HOOKS, of_capture.CHILDREN} <= vars(module).keys() and hasattr(module, of_capture.REPLICATE)
    assert internals.own_parameters(module)["weight"] is module.weight and not internals.has_global_hooks()
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: None):
        assert internals.has_global_hooks()
    assert "_fsdp_flattened" in inspect.getsource(importlib.import_module("torch.distributed.fsdp._common_utils"))
    dispatcher = importlib.import_module("torch.distributed.tensor._dispatch")
    assert "_allow_implicit_replication" in inspect.getsource(dispatcher)
    symmetric_memory = importlib.import_module("torch.distributed._symmetric_memory")
    assert callable(symmetric_memory.empty) and callable(symmetric_memory.rendezvous)
    assert (
        internals.constant_under_dynamo(lambda: 0).__dict__ == torch.compiler.assume_constant_result(lambda: 0).__dict__
    )


def test_the_names_that_are_matched_in_graphs():
    homes = torch, torch._C, torch._C._functorch, torch.autograd.forward_ad
    for name in (*of_fusion.TRANSFORM_ENTRIES, *of_fusion.PLAIN_PRIVATE_FUNCTIONS):
        assert any(hasattr(home, name) for home in homes) or (name == "_grouped_mm" and torch.__version__ < "2.8"), name
    assert of_fusion.operator_name(torch.ops.aten.add_.Tensor) == "aten::add_"
    assert of_fusion.operator_writes(torch.ops.aten.add_) and not of_fusion.operator_writes(torch.ops.aten.add)
    assert of_fusion.is_compilers_own_operator(*of_fusion.operator_name(torch.ops.aten._assert_async).split("::"))
    assert all(hasattr(torch.ops.aten, name.removeprefix("aten::")) for name in of_fusion.TESTS_OF_NUMBERS)
    assert len(internals.attention_backends()) == 4 and all(map(callable, of_fusion.mode_switches()))


@needs_fusing
def test_dynamos_settings():
    missing = [name for name in dynamo._LATER_SETTINGS if not hasattr(torch._dynamo.config, name)]
    assert not missing or torch.__version__ < "2.13"
    with dynamo.pinned_settings(""):
        assert torch._dynamo.config.allow_unspec_int_on_nn_module
    assert not torch._dynamo.config.allow_unspec_int_on_nn_module


@pytest.mark.skipif(torch.__version__ < "2.8", reason="it cannot say which hooks hold the saved tensors")
def test_a_checkpoint_and_its_recomputation_are_known_as_one():
    seen = []

    def step(x):
        current = checkpoints.current()
        seen.append(current.recall("step") if current.is_recomputing else current.remember("step", len(x)))
        return x.sin()

    first, second = (checkpoint(step, torch.ones(n, requires_grad=True), use_reentrant=False).sum() for n in (2, 3))
    first.backward(retain_graph=True), second.backward(), first.backward()
    assert seen == [None, None, 2, 3, 2] and checkpoints.current() is None
