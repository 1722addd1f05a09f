"""Putting a loaded model's norms on our kernels, and taking them off again."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Literal

import torch

from ..._help.docstrings import documented
from ..._spec.options import one_of
from .._capture.hooks import described
from .._decode.loops import can_generate
from .._fusion.log import Entry
from .._recognise.arithmetic import PatchOptions
from .._recognise.recognition import Recognition, unrecognised
from . import hub_kernels
from .classes import FUSION, ModuleClass, become, keepers_of_forward
from .library_norms import stand_in_for
from .patched import Patched, adopt, first_recognition, patched_class, restore
from .report import PatchReport

_NAMED_LIKE_A_NORM = re.compile(r"(?i)rms|norm(?!al)")
_MODEL = {"model": "any torch.nn.Module, on the meta device too, or a pipeline of diffusers or transformers."}


@documented(
    _MODEL,
    memory_efficient="has each norm save its output for backward in place of its input. Gated norms ignore it, and "
    "so do those that call F.normalize.",
    layer_norms="also takes LayerNorms and GroupNorms.",
    exact="if it is False, also takes norms that round otherwise than the kernels in 16 bits.",
    fuse='folds into each norm what stands next to it, in calls that are large enough to gain. "always" does so in '
    "every call. It implies layer_norms.",
    exclude="glob patterns of module names. A module that matches is left, with all below it.",
    cuda_graphs="replays each decoding step of transformers' generate from one CUDA graph. It implies fuse.",
)
def patch(
    model: object, *, memory_efficient: bool = False, layer_norms: bool = False, exact: bool = True,
    fuse: bool | Literal["always"] = False, exclude: str | Iterable[str] = (), cuda_graphs: bool = False,
) -> PatchReport:  # fmt: skip
    """Puts every RMSNorm of a model on our kernels, in place, and reports what was done.

    A module is recognised by watching its own forward run on probes. It is left alone unless the kernels do all
    that it does and round as it does. Its parameters, hooks and state-dict keys stay as they are. A second call
    replaces the first.

    Returns:
        A PatchReport. Print it, also after the model has run, to see what was patched and fused, and why
        anything was not.

    Example:
        >>> import torch, cupy_rmsnorm.torch as ours
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.RMSNorm(8, eps=1e-6))
        >>> print(ours.patch(model))
        Patched 1 norms and left 0.
          patched 1 RMSNorm (1): rounds once
    """
    layer_norms, exact = one_of("layer_norms", layer_norms, (False, True)), one_of("exact", exact, (False, True))
    cuda_graphs = one_of("cuda_graphs", cuda_graphs, (False, True))
    fuse = one_of("fuse", fuse, (False, True, "always")) or cuda_graphs
    if fuse and torch.__version__ < "2.7":
        raise RuntimeError(f"fuse and cuda_graphs need torch 2.7; this is {torch.__version__}")
    settings = PatchOptions(bool(memory_efficient), layer_norms or bool(fuse), exact, skips_small=fuse is True)
    roots = _roots(model)
    excluded = _excluded(roots, [exclude] if isinstance(exclude, str) else list(exclude))
    unpatch(model)
    if fuse:
        hub_kernels.switch_off([module for _, module in _named_modules(roots)], excluded)
    patched, left = _patch_norms(roots, settings, excluded)
    if not fuse:
        return PatchReport(patched, left)

    from .blocks import Fusion  # it imports Dynamo, which takes a second

    fusion = Fusion(is_always=fuse == "always", replays=cuda_graphs)
    for name, root in roots.items():
        fusion.take_blocks_of(root, name, excluded)
    for _, module in _named_modules(roots):
        if (isinstance(module, Patched) or (cuda_graphs and can_generate(module))) and module not in excluded:
            vars(module)[FUSION] = fusion
    return PatchReport(patched, left, fusion.log)


def _patch_norms(
    roots: Mapping[str, torch.nn.Module], settings: PatchOptions, excluded: set[torch.nn.Module]
) -> tuple[tuple[Entry, ...], tuple[Entry, ...]]:
    """The entries of those that were patched, and of those that were left."""
    patched, left = [], {}
    for name, module in _named_modules(roots):
        original = module._unpatched_class if isinstance(module, Patched) else type(module)
        recognition = unrecognised(original, "it is excluded") if module in excluded else _recognition(module, original)
        if (recognition := recognition.under(settings)).is_taken:
            adopt(module, recognition, settings)
            if not isinstance(module, Patched):
                become(module, patched_class(original))  # type: ignore[arg-type]
            patched.append(Entry(name, original.__name__, recognition.summary(settings.memory_efficient)))
        elif recognition.is_near or any(_NAMED_LIKE_A_NORM.search(each.__name__) for each in original.__mro__):
            left[module] = Entry(name, original.__name__, recognition.reason)
    # A wrapper such as AdaLN is named like a norm too, but the norm inside it has been taken.
    not_wrappers = [
        entry for module, entry in left.items() if not any(isinstance(m, Patched) for m in module.children())
    ]
    return tuple(patched), tuple(not_wrappers)


@documented(_MODEL)
def unpatch(model: object) -> None:
    """Undoes `patch`, in place."""
    modules = [module for _, module in _named_modules(_roots(model))]
    for module in modules:
        if isinstance(module, Patched):
            restore(module)
        elif FUSION in vars(module):
            from . import blocks

            blocks.restore(module)
    hub_kernels.switch_on_again(modules)


def _roots(model: object) -> dict[str, torch.nn.Module]:
    if isinstance(model, torch.nn.Module):
        return {"": model}
    if any(each.__module__ == "transformers.pipelines.base" for each in type(model).__mro__):
        held = {"": vars(model).get("model"), "assistant_model": vars(model).get("assistant_model")}
        return {name: each for name, each in held.items() if isinstance(each, torch.nn.Module)}
    if not isinstance(components := getattr(model, "components", None), Mapping):
        kinds = "a torch.nn.Module, or a pipeline of diffusers or transformers"
        raise TypeError(f"model is a {type(model).__name__}; it must be {kinds}")
    return {name: each for name, each in components.items() if isinstance(each, torch.nn.Module)}


def _named_modules(roots: Mapping[str, torch.nn.Module]) -> list[tuple[str, torch.nn.Module]]:
    seen: set[torch.nn.Module] = set()
    return [each for name, root in roots.items() for each in root.named_modules(seen, name)]


def _excluded(roots: Mapping[str, torch.nn.Module], patterns: list[str]) -> set[torch.nn.Module]:
    named = [each for name, root in roots.items() for each in root.named_modules(None, name, remove_duplicate=False)]
    excluded: set[torch.nn.Module] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"exclude has a {type(pattern).__name__}; it must be glob patterns of module names")
        excluded.update(*(module.modules() for name, module in named if fnmatch.fnmatchcase(name, pattern)))
    return excluded


def _recognition(module: torch.nn.Module, original: ModuleClass) -> Recognition:
    if isinstance(module, torch.jit.ScriptModule):
        return unrecognised(torch.nn.Module, "it has been compiled to TorchScript")
    if getattr(module, "runs_on_cupy_rmsnorm", False):
        return unrecognised(original, "it already runs on these kernels")
    if next(module.children(), None) is not None and not stand_in_for(module, original):
        return unrecognised(original, "it has submodules")
    if "forward" in vars(module) and next(keepers_of_forward(module, type(module).forward), None) is None:
        return unrecognised(original, f"its forward has been replaced by {described(vars(module)['forward'])}")
    return first_recognition(module, original)
