"""The private names of torch's that reading and rewriting a captured graph needs."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._C import _functorch


def stands_for_plain_tensor(example: Any) -> bool:
    is_fake = type(example) is torch._subclasses.FakeTensor
    return is_fake and example.layout == torch.strided and not _functorch.is_functorch_wrapped_tensor(example)


def example_size(size: int | torch.SymInt) -> int | None:
    """What a size was in the call that was captured. Asking adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size  # type: ignore[no-any-return]


def example_float(number: torch.SymFloat) -> float | None:
    return number.node.hint  # type: ignore[no-any-return]


def is_fixed_size(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_Integer)


def size_expression(size: torch.SymInt) -> Any:
    """In SymPy, with what the guards have fixed so far put in."""
    return size.node.expr


def example_of(node: torch.fx.Node) -> Any:
    """Dynamo's stand-in for what the node gives: a fake tensor, a symbolic number, a tuple of those, or None."""
    return node.meta.get("example_value")


def set_example(node: torch.fx.Node, example: object) -> None:
    node.meta["example_value"] = example


def module_of(node: torch.fx.Node) -> tuple[str, object]:
    """The dotted path and the class of the innermost module in whose forward Dynamo found it."""
    source, module_class = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
    return dotted_path(source), module_class


def dotted_path(source: str) -> str:
    """From Dynamo's source code for an object, such as L['module']._modules['mlp'].weight, without its start."""
    words = re.findall(r"\w+", re.sub(r"[LG]\['\w+'\](\[\d+\])*", "", source.partition(".__class__")[0]))
    lookups = ("_modules", "_parameters", "_buffers", "__dict__", "getattr")
    return ".".join(word for word in words if word not in lookups)


def describe_as(node: torch.fx.Node, other: torch.fx.Node) -> None:
    """Gives it the other's example and module."""
    node.meta.update({name: other.meta[name] for name in ("example_value", "nn_module_stack") if name in other.meta})


# The functions by which Dynamo's graphs enter a transform.
TRANSFORM_ENTRIES = {f"_{kind}_increment_nesting" for kind in ("vmap", "grad", "jvp", "func")}
TRANSFORM_ENTRIES |= {"_enter_dual_level", "enter_dual_level", "_make_dual", "make_dual"}
# Matrix products, and the note that torch takes when a forward makes a module, as in `nn.Softmax(-1)(x)`.
PLAIN_PRIVATE_FUNCTIONS = ("_grouped_mm", "_scaled_mm", "_int_mm", "_log_api_usage_once")


class ModeSwitches(NamedTuple):
    """The functions by which Dynamo's graphs enter and leave a `with`."""

    set_grad_enabled: Callable[..., object]
    enter_autocast: Callable[..., object]
    exit_autocast: Callable[..., object]


def mode_switches() -> ModeSwitches:
    autocast = torch.amp.autocast_mode
    return ModeSwitches(torch._C._set_grad_enabled, autocast._enter_autocast, autocast._exit_autocast)


def operator_name(target: object) -> str | None:
    """Such as "aten::add", if it is a registered operator. A higher-order one is not."""
    if isinstance(target, torch._ops.OpOverload):
        target = target.overloadpacket
    return target._qualified_op_name if isinstance(target, torch._ops.OpOverloadPacket) else None


def operator_writes(target: object) -> bool:
    """Whether it is a registered operator that may write into an argument."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return any(operator_writes(getattr(target, name)) for name in target.overloads() if "out" not in name)
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


# These run on the host, and raise an ordinary error.
TESTS_OF_NUMBERS = ("aten::_assert_scalar", "aten::sym_constrain_range_for_size")


def is_compilers_own_operator(namespace: str, name: str) -> bool:
    """Whether Dynamo writes it in place of something else: an assertion, a collective or a change of stream."""
    is_assertion = namespace == "aten" and name.startswith(("_assert", "_functional_assert", "sym_constrain_range"))
    return is_assertion or "c10d" in namespace or namespace in ("prims", "inductor", "streams", "profiler", "_dtensor")


def inductor() -> tuple[Any, Any]:
    """Its settings, and the base class of a pass."""
    from torch._inductor import config, custom_graph_pass

    return config, custom_graph_pass.CustomGraphPass
