"""With fuse=True: how each block gets a forward of ours while its class stays its own.

Pickles of fused models name `Fusion` and `_blank` by this file's path.
"""

import collections
import functools
import itertools
import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from .._capture.block import Block
from .._capture.finding import blocks_of, children_with_norms, is_wrapper
from .._capture.graphs import AlikeBlocks
from .._capture.hooks import described
from .._capture.internals import REPLICATE
from .._capture.marks import is_block_forward
from .._capture.own_checkpoints import checkpointed_methods
from .._decode import loops
from .._fusion import inductor
from .._fusion.log import FusionLog
from .classes import BLOCK, FUSION, ModuleClass, ask_for_fusion, forward_like, keepers_of_forward
from .weak_module import WeakModule, module_of

_numbers = itertools.count()
_METHODS = "_cupy_rmsnorm_methods"  # the attribute with the names of a block's methods that are parts of it
_REPLICAS = (
    "DataParallel ran a new copy of the block in each call, and no graph would outlive such a copy. "
    "DistributedDataParallel makes none"
)


class Fusion:
    """What the modules of one model share. A copy starts with no graphs."""

    def __init__(self, is_always: bool = False, replays: bool = False) -> None:
        self.is_always, self.replays = is_always, replays
        self.log, self.key = FusionLog(), str(next(_numbers))
        self.alike_blocks: dict[object, AlikeBlocks] = {}
        inductor.logs[self.key] = self.log
        if replays:
            self.log.steps = collections.Counter()
            loops.wrap_loops(_step_counts_of)

    def __reduce__(self) -> tuple[object, ...]:
        return Fusion, (self.is_always, self.replays)

    def mark_graph(self) -> None:
        inductor.install(self.key)
        inductor.mark(self.key)

    def take_blocks_of(self, root: Module, name: str, excluded: Collection[Module]) -> None:
        for path, block in blocks_of(root, name):
            self._take(block, path, excluded, is_part=False)

    def take_parts_of(self, module: Module, name: str) -> None:
        """A block that cannot be captured whole has its parts captured: attention, say, beside a router."""
        for path, child in children_with_norms(module, name):
            self._take(child, path, excluded=(), is_part=True)
        for method in checkpointed_methods(module) if torch.__version__ >= "2.8" else ():  # 2.7 fuses in no checkpoint
            _install_method(module, method, Block(self, f"{type(module).__name__}'s `{method}`", name, is_part=True))

    def _take(self, module: Module, name: str, excluded: Collection[Module], is_part: bool) -> None:
        if isinstance(module, torch.jit.ScriptModule) or BLOCK in vars(module):
            return
        if "forward" in vars(module) and next(keepers_of_forward(module, type(module).forward), None) is None:
            self.log.add_refusal(
                type(module).__name__, f"its forward has been replaced by {described(vars(module)['forward'])}"
            )
        elif is_wrapper(module) or any(each in excluded for each in module.modules()):
            for path, child in children_with_norms(module, name):
                self._take(child, path, excluded, is_part)
        else:
            _install(module)
            vars(module).update({FUSION: self, BLOCK: Block(self, type(module).__name__, name, is_part)})


def _step_counts_of(model: Module) -> loops.StepCounts | None:
    """None unless the model was patched with cuda_graphs=True. Any of its modules may be the one that says so."""
    fusion = next((vars(each)[FUSION] for each in model.modules() if FUSION in vars(each)), None)
    return None if fusion is None else fusion.log.steps


# The forward is an attribute of the instance, because other libraries look a block up by its exact class.


def _call(owner: Module | WeakModule, _: ModuleClass, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    module = module_of(owner)
    if is_dynamo_compiling():
        ask_for_fusion(module)
        own_forward = type(module).forward  # Dynamo cannot call a method of a class that is allowed in its graphs
        return own_forward(module, *args, **kwargs)
    block = module.__dict__.get(BLOCK) or _block_of_a_copy(module)
    return block.call(module, args, kwargs) if block else type(module).forward(module, *args, **kwargs)


def _block_of_a_copy(module: Module) -> Block | None:
    """None if a wrapper has kept this forward after `unpatch`."""
    if (fusion := vars(module).get(FUSION)) is None:
        return None
    return vars(module).setdefault(BLOCK, Block(fusion, type(module).__name__))  # type: ignore[no-any-return]


@functools.cache
def _forward_of(block_class: ModuleClass) -> Callable[..., Any]:
    return forward_like(block_class, _call, is_blocks=True)


def _install(module: Module) -> None:
    """A plain copy would keep a forward that is bound to the original, so the ways of copying are ours too."""
    owner: Module | WeakModule = module
    if torch.__version__ >= "2.8":  # before that, the user's torch.compile could not follow the weak reference
        owner = WeakModule(module, own_attributes=("forward", BLOCK, "__reduce_ex__", REPLICATE))
    forward = types.MethodType(_forward_of(type(module)), owner)  # type: ignore[arg-type]
    if "forward" in vars(module):
        for replace in list(keepers_of_forward(module, type(module).forward)):
            replace(forward)
    else:
        vars(module)["forward"] = forward
    vars(module)["__reduce_ex__"] = types.MethodType(_reduce, owner)
    vars(module)[REPLICATE] = types.MethodType(_replica, owner)


def _install_method(module: Module, name: str, block: Block) -> None:
    """Has the block serve the calls of that method. A copy of the module starts without it."""

    def method(owner: WeakModule, *args: Any, **kwargs: Any) -> Any:
        module = module_of(owner)
        own_method = getattr(type(module), name)
        if is_dynamo_compiling():
            return own_method(module, *args, **kwargs)
        return block.call(module, args, kwargs, own_method)

    methods = vars(module)[_METHODS] = (*vars(module).get(_METHODS, ()), name)
    vars(module)[name] = types.MethodType(method, WeakModule(module, own_attributes=methods))


def _without_ours(attributes: dict[str, Any]) -> dict[str, Any]:
    ours = (BLOCK, "__reduce_ex__", REPLICATE, _METHODS, *attributes.get(_METHODS, ()))
    kept = {name: value for name, value in attributes.items() if name not in ours}
    if is_block_forward(kept.get("forward")):
        del kept["forward"]
    return kept


def _reduce(owner: Module | WeakModule, protocol: int) -> tuple[object, ...]:
    module = module_of(owner)
    return _blank, (type(module),), _without_ours(module.__getstate__())


def _replica(owner: Module | WeakModule) -> Module:
    """DataParallel makes one for every call, which no graph would outlive."""
    module = module_of(owner)
    replica: Module = getattr(type(module), REPLICATE)(module)
    if block := vars(module).get(BLOCK) or _block_of_a_copy(module):
        block.calls.unfused[_REPLICAS] += 1
    replica.__dict__ = _without_ours(vars(replica))
    return replica


def _blank(block_class: ModuleClass) -> Module:
    module = object.__new__(block_class)
    _install(module)
    return module


def restore(module: Module) -> None:
    """Gives a block its own forward back."""
    vars(module).pop(FUSION)
    if "__reduce_ex__" not in vars(module):
        return
    if not is_block_forward(vars(module).get("forward")):
        own = types.MethodType(type(module).forward, module)
        for replace in list(keepers_of_forward(module, None)):
            replace(own)
    ours = vars(module).keys() - _without_ours(vars(module)).keys()
    for name in ours:
        del vars(module)[name]
