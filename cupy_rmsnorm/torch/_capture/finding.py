"""Which modules of a model are its blocks."""

import collections
from collections.abc import Callable, Iterable, Iterator

import torch
from torch.nn import Module

from .internals import WRAPPERS_HOMES
from .marks import PatchedNorm
from .mentions import mentions_norm

_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)  # they have no forward
_LISTS = (*_CONTAINERS, torch.nn.Sequential)
_Test = Callable[[Module], bool]
NamedModule = tuple[str, Module]


def blocks_of(root: Module, name: str) -> list[NamedModule]:
    """The model's blocks: first those that have norm modules, then others whose code mentions a norm.

    A model without such repeated blocks is itself the one block, if it has a norm anywhere. Otherwise any repeated
    module is a block, since its norm may lie in a function that its code does not name. Its trace will tell.
    """
    blocks = list(_blocks(root, name, _has_norm_modules, is_listed=False))
    blocks += _others(blocks, _blocks(root, name, _may_have_norms, is_listed=False))
    if not blocks and (_may_have_norms(root) or (mentions_norm(root) and not _is_norm(root))):
        return list(_blocks(root, name, _test_for(root), is_listed=True))
    unknown = _others(blocks, _blocks(root, name, _may_hide_a_norm, is_listed=False))
    counts = collections.Counter(type(block) for _, block in unknown)
    return blocks + [(path, block) for path, block in unknown if counts[type(block)] > 1]


def _others(blocks: Iterable[NamedModule], candidates: Iterable[NamedModule]) -> list[NamedModule]:
    taken = {each for _, block in blocks for each in block.modules()}
    return [(path, block) for path, block in candidates if taken.isdisjoint(block.modules())]


def children_with_norms(module: Module, name: str) -> Iterator[NamedModule]:
    return _children(module, name, _test_for(module))


def is_wrapper(module: Module) -> bool:
    """Whether it only holds other modules, as FSDP1's, DDP's or a checkpoint's wrapper does, or a ModuleList."""
    is_torchs = type(module).__module__.startswith(WRAPPERS_HOMES)
    return isinstance(module, _CONTAINERS) or (is_torchs and len([*module.children()]) == 1)


def _is_norm(module: Module) -> bool:
    return isinstance(module, PatchedNorm) or getattr(module, "runs_on_cupy_rmsnorm", False)


def _has_norm_modules(module: Module) -> bool:
    return any(_is_norm(each) for each in module.modules() if each is not module)


def _may_have_norms(module: Module) -> bool:
    """Whether it has a norm module or mentions a norm. One with no children and no matrix is too small to count."""
    if _is_norm(module) or not ([*module.children()] or any(each.ndim > 1 for each in module.parameters())):
        return False
    return any(_is_norm(each) or mentions_norm(each) for each in module.modules())


def _may_hide_a_norm(module: Module) -> bool:
    """Whether it has weights and code of its own. One that has a BatchNorm is taken to need no other norm."""
    parts = list(module.modules())
    has_own_code = any(not type(each).__module__.startswith("torch.") for each in parts)
    has_statistics = any(getattr(each, "running_mean", None) is not None for each in parts)
    return has_own_code and any(each.ndim > 1 for each in module.parameters()) and not has_statistics


def _test_for(module: Module) -> _Test:
    """How to tell which children have norms. A mention is only a guess, so it counts only without norm modules."""
    return _has_norm_modules if _has_norm_modules(module) else _may_have_norms


def _children(module: Module, name: str, has_norms: _Test) -> Iterator[NamedModule]:
    for own_name, child in module.named_children():
        if has_norms(child):
            yield f"{name}.{own_name}".lstrip("."), child


def _holds_repeats(module: Module, has_norms: _Test) -> bool:
    for each in module.modules():
        if isinstance(each, _LISTS):
            counts = collections.Counter(type(item).__name__ for item in each.children() if has_norms(item))
            if any(count > 1 for count in counts.values()):
                return True
    return False


def _blocks(module: Module, name: str, has_norms: _Test, is_listed: bool) -> Iterator[NamedModule]:
    """The outermost items of a list that have norms below them, and that hold no such repeated items themselves.

    `is_listed` says whether the module is an item of a list.
    """
    if is_listed and not (is_wrapper(module) or _holds_repeats(module, has_norms)):
        yield name, module
        return
    holds_items = isinstance(module, _LISTS) or (is_listed and is_wrapper(module))
    for path, child in _children(module, name, has_norms):
        yield from _blocks(child, path, has_norms, is_listed=holds_items)
