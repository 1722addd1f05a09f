"""What each node of a captured graph does. A rule asks here, and does not go by a node's target."""

import enum
import inspect
import math
import operator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from .._recognise import autocast
from . import calls, internals

_OPERATION = "cupy_rmsnorm_operation"


class NodeKind(enum.Enum):
    BOUNDARY = "an input, a constant or the output"
    RESHAPE = "the same elements in the same order"
    PERMUTE = "the same elements, with the axes in another order"
    CAST = "the same elements, perhaps in another dtype, place or layout"
    PART = "some of the elements, or an item of a tuple"
    JOIN = "several tensors laid side by side"
    ARITHMETIC = "a sum, a difference, a product or a negation"
    SIZE = "a question about sizes"
    DEVICE = "a question about the GPU, whose answer the trace has already used"
    ASSUMPTION = "a test of what the trace assumed about a number that it read from a tensor"
    RANDOM = "a tensor operation that may draw random numbers"
    PLAIN = "any other tensor operation, or a registered operator"
    OURS = "a call that the pass has put in"
    MODE = "entering or leaving autocast or no_grad"
    TRANSFORM = "entering a function transform, or forward-mode differentiation"
    UNKNOWN = "anything else. Run eagerly, it may not mean what the block's own code means"


_NAMES = {
    NodeKind.RESHAPE: "view reshape unflatten flatten squeeze unsqueeze",
    NodeKind.PERMUTE: "transpose permute movedim",
    NodeKind.CAST: "to type type_as float double half bfloat16 contiguous",
    NodeKind.PART: "getitem chunk split split_with_sizes unbind narrow",
    NodeKind.JOIN: "cat concat stack",
    NodeKind.ARITHMETIC: "add sub mul neg",
    NodeKind.SIZE: "size sym_size",
    NodeKind.RANDOM: (
        "dropout dropout_ dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout rrelu gumbel_softmax "
        "rand rand_like randn randn_like randint randint_like randperm bernoulli multinomial normal poisson "
        "bernoulli_ normal_ uniform_ random_ exponential_ cauchy_ geometric_ log_normal_ scaled_dot_product_attention "
        "multi_head_attention_forward"
    ),
    # These act on autograd, on the process or on the host's memory, or stop the program.
    NodeKind.UNKNOWN: "backward register_hook retain_grad requires_grad_ detach_ numpy record_stream pin_memory",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_IN_PLACE_OPERATORS = {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"}
_IN_PLACE_OPERATORS |= {"iand", "ior", "ixor", "ilshift", "irshift"}
# Their names do not say that they update running statistics.
_STATISTICS_KEEPERS = {"batch_norm", "instance_norm"}
# After one of these, Dynamo's example of the tensor no longer has the shape that earlier nodes saw.
_RESHAPES_IN_PLACE = {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"}
_RESHAPES_IN_PLACE |= {"resize_", "resize_as_", "set_"}
# Where each random operation takes the probability, which makes it no random operation at all if it is zero.
_PROBABILITIES = {"dropout": (1, "p", 0.5), "scaled_dot_product_attention": (4, "dropout_p", 0.0)}
_ON_NUMBERS = (getattr, abs, min, max, round, torch.sym_int, torch.sym_float, torch.sym_min, torch.sym_max)
_ON_NUMBERS += (torch.sym_not, torch.sym_sum, torch.sym_ite, torch.sym_sqrt, torch.Size)  # type: ignore[assignment]


_declared_plain: list[object] = []
_declared_writers: list[object] = [calls.cache_heads]
_F = TypeVar("_F")


def counts_as_plain(function: _F, may_write: bool = False) -> _F:
    """For a function of ours that a trace writes into the graph. It changes no argument, unless it `may_write`."""
    _declared_plain.append(function)
    if may_write:
        _declared_writers.append(function)
    return function


class Operation(NamedTuple):
    kind: NodeKind
    name: str = ""  # of the method or the function, without surrounding double underscores


def operation(node: object) -> Operation:
    """Anything but a node counts as a boundary, so that a rule may ask about any argument."""
    if not isinstance(node, Node) or node.op in ("placeholder", "get_attr", "output"):
        return Operation(NodeKind.BOUNDARY)
    known_target, known = node.meta.get(_OPERATION, (None, None))
    if known is None or known_target is not node.target:
        known = _classified(node)
        node.meta[_OPERATION] = node.target, known
    return known  # type: ignore[no-any-return]


def kind_of(node: object) -> NodeKind:
    return operation(node).kind


def name_of(node: object) -> str:
    return operation(node).name


def argument(node: Node, position: int, name: str, default: object = None) -> object:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name, default)


def _classified(node: Node) -> Operation:
    target = node.target
    if node.op == "call_method" and isinstance(target, str):
        is_dunder = target.startswith("__") and target.endswith("__")
        is_public = hasattr(Tensor, target) and (is_dunder or not target.startswith("_"))
        return (
            _by_name(node, target[2:-2] if is_dunder else target) if is_public else Operation(NodeKind.UNKNOWN, target)
        )
    name = getattr(target, "__name__", str(target))
    if node.op != "call_function":
        return Operation(NodeKind.UNKNOWN, name)
    if any(target is each for each in calls.ALL):
        return Operation(NodeKind.OURS, name)
    if any(target is each for each in internals.mode_switches()):
        return Operation(NodeKind.MODE, name)
    if target in (torch.cuda.get_device_capability, torch.cuda.get_device_properties):
        return Operation(NodeKind.DEVICE, name)
    if name in internals.TRANSFORM_ENTRIES:
        return Operation(NodeKind.TRANSFORM, name)
    if qualified := internals.operator_name(target):
        return _registered(qualified)
    if _is_plain_function(target, name):
        return _by_name(node, name)
    return Operation(NodeKind.UNKNOWN, name)


def _by_name(node: Node, name: str) -> Operation:
    kind = _KINDS.get(name, NodeKind.PLAIN)
    if name == "getitem" and _only_adds_axes(node.args[1]):
        kind = NodeKind.RESHAPE
    if name in _PROBABILITIES:
        is_off = name == "dropout" and argument(node, 2, "training") is False
        if is_off or argument(node, *_PROBABILITIES[name]) == 0:
            kind = NodeKind.PLAIN
    return Operation(kind, name)


def _only_adds_axes(index: object) -> bool:
    """As in `scale[:, None]`."""
    items = index if isinstance(index, tuple) else (index,)
    return None in items and all(item in (None, Ellipsis, slice(None)) for item in items)


def _registered(qualified: str) -> Operation:
    """Its name keeps the namespace, so that no rule takes it for the method that has other arguments."""
    namespace, _, name = qualified.partition("::")
    if namespace == "aten" and name == "sym_size":
        return Operation(NodeKind.SIZE, name)
    if qualified in internals.TESTS_OF_NUMBERS:
        return Operation(NodeKind.ASSUMPTION, qualified)
    # A compiled te block keeps no state between calls, where the eager one does.
    if internals.is_compilers_own_operator(namespace, name) or qualified == "cupy_rmsnorm::block":
        return Operation(NodeKind.UNKNOWN, qualified)
    is_random = namespace == "aten" and _KINDS.get(name) is NodeKind.RANDOM
    return Operation(NodeKind.RANDOM if is_random else NodeKind.PLAIN, qualified)


def _is_plain_function(function: object, name: str) -> bool:
    if getattr(operator, name, None) is function or getattr(math, name, None) is function:
        return True
    if any(function is each for each in _ON_NUMBERS) or name in internals.PLAIN_PRIVATE_FUNCTIONS:
        return True
    if any(function is each for each in _declared_plain):
        return True
    if name.startswith("_"):
        return False
    home = getattr(function, "__module__", None) or ""
    if home in ("torch.nn.functional", "torch.functional", "einops.einops"):
        return True
    if inspect.ismethoddescriptor(function):
        return getattr(Tensor, name, None) is function
    return home.partition(".")[0] == "torch" and inspect.isbuiltin(function) and hasattr(torch.ops.aten, name)


def written_by(node: Node) -> list[Node]:
    """The tensors that it may write into."""
    kind, name = operation(node)
    keeps_statistics = name in _STATISTICS_KEEPERS and has_running_statistics(node)
    if kind is NodeKind.UNKNOWN or keeps_statistics or internals.operator_writes(node.target):
        return node.all_input_nodes
    if any(node.target is each for each in _declared_writers):
        return node.all_input_nodes
    if "out" in node.kwargs:
        outputs: list[Node] = []
        torch.fx.map_arg(node.kwargs["out"], outputs.append)
        return outputs
    if name.endswith("_") and name not in ("and_", "or_", "not_", "is_"):
        return node.all_input_nodes[:1]
    return node.all_input_nodes[:1] if name in _IN_PLACE_OPERATORS or _is_told_to_write(node) else []


def has_running_statistics(node: Node) -> bool:
    """Of a call of batch_norm or instance_norm. Only the public functions take their arguments in this order."""
    is_public = getattr(node.target, "__module__", None) == "torch.nn.functional"
    return not is_public or any(argument(node, *each) is not None for each in ((1, "running_mean"), (2, "running_var")))


def _is_told_to_write(node: Node) -> bool:
    """As `F.silu(x, inplace=True)` is, by keyword or by position."""
    if not inspect.isfunction(node.target) or node.target.__module__ != "torch.nn.functional":
        return False
    parameters = list(inspect.signature(node.target).parameters)
    return "inplace" in parameters and bool(argument(node, parameters.index("inplace"), "inplace"))


def narrows_its_operands(node: Node) -> bool:
    """Whether it casts any float32 operand to its result's 16 bits. Outside autocast it would refuse one."""
    example = internals.example_of(node)
    return name_of(node) in autocast.NARROWED and isinstance(example, Tensor) and example.itemsize == 2


def widens_its_operands(node: Node) -> bool:
    """Whether it works on float32 copies of any 16-bit operands, as under autocast."""
    example = internals.example_of(node)
    return name_of(node) in autocast.WIDENED and isinstance(example, Tensor) and example.dtype == torch.float32


def launches_kernel(node: Node) -> bool:
    """A guess, which misses the casts and the reshapes that copy."""
    is_busy = kind_of(node) in (NodeKind.ARITHMETIC, NodeKind.JOIN, NodeKind.PLAIN, NodeKind.RANDOM)
    is_ours = kind_of(node) is NodeKind.OURS or name_of(node) == "cupy_rmsnorm::run"
    return is_ours or (is_busy and isinstance(internals.example_of(node), Tensor))


def hides_shapes(node: Node) -> bool:
    """Whether the graph's examples cannot be trusted because of it."""
    return kind_of(node) is NodeKind.TRANSFORM or name_of(node) in _RESHAPES_IN_PLACE
