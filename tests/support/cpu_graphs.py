"""A stand-in for CUDA graphs on the CPU.

Like a real capture, it runs the Python once and leaves all memory as it was. A launch repeats the operations on the
same memory, with the same numbers, and runs none of the Python. What would end a real capture raises here too.
"""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from cupy_rmsnorm.torch._decode import attention, internals, recorder, step
from cupy_rmsnorm.torch._mlp._internals import written_arguments

from . import emulator

aten = torch.ops.aten
_WAITS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_REFUSED = "CUDA error: operation not permitted when stream is capturing"


def _waits(operator, args):
    if operator is aten.index.Tensor:
        return any(each is not None and each.dtype == torch.bool for each in args[1])
    return any(tag in operator.tags for tag in _WAITS)


def _draws(operator, args):
    return torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in str(operator)


def _only_views(operator, args, result):
    """In inference mode, operators such as `reshape` arrive whole, and may copy."""
    if not operator.is_view:
        return torch.Tag.inplace_view in operator.tags
    return all(
        each.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr() for each in tree_leaves(result)
    )


class _Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    # Torch's own methods also set flags for the whole process, which several threads would leave set.
    def __enter__(self):
        _push_mode(self)

    def __exit__(self, *_):
        _pop_mode()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _waits(operator, args):
            raise RuntimeError(_REFUSED)
        if _draws(operator, args):
            raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")
        written = [each for each in written_arguments(operator, args, kwargs) if each is not None]
        self.overwritten += [(each.detach(), each.clone()) for each in written]
        # A graph holds addresses, and does not see a tensor being given other memory.
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        result = operator(*args, **kwargs)
        if not _only_views(operator, args, result):
            self.operations.append((operator, given, tree_map_only(torch.Tensor, torch.Tensor.detach, result)))
        return result

    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    @torch.autocast("cpu", enabled=False)
    def launch(self):
        for operator, (args, kwargs), kept in self.operations:
            for old, new in zip(tree_leaves(kept), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class CpuRecorder:
    def record(self, work):
        capture = _Capture()
        try:
            with capture:
                result = work()
        finally:
            capture.undo()
        return capture.launch, result


def _without_modes(method):
    def call(*args):
        with _disable_current_modes() if step.running.step else contextlib.nullcontext():
            return method(*args)

    return call


def _is_capturing():
    return isinstance(torch.utils._python_dispatch._get_current_dispatch_mode(), _Capture)


def _tolist(tensor, original=torch.Tensor.tolist):
    if _is_capturing():
        raise RuntimeError(_REFUSED)
    return original(tensor)


def _flash_attention(queries, keys, values, query_starts, key_starts, key_counts, most_keys, scale):
    places = torch.arange(len(keys))
    sees = (places >= key_starts[:-1, None]) & (places < (key_starts[:-1] + key_counts)[:, None])
    heads_first = (each.transpose(0, 1) for each in (queries, keys, values))
    return F.scaled_dot_product_attention(*heads_first, sees, scale=scale, enable_gqa=True).transpose(0, 1)


@contextlib.contextmanager
def installed():
    """A real capture is no dispatch mode, so blocks choose their graphs without seeing this one."""
    from cupy_rmsnorm.torch._capture import block

    changes = [
        (recorder, "can_record", lambda device: True),
        (recorder, "borrowed", lambda device: contextlib.nullcontext(CpuRecorder())),
        (step, "KNOWN_HOMES", (*step.KNOWN_HOMES, __name__, emulator.__name__)),
        (block.Block, "_route_of", _without_modes(block.Block._route_of)),
        (block.Block, "_graph_for", _without_modes(block.Block._graph_for)),
        (internals, "allows_flash_attention", lambda *_: torch.backends.cuda.flash_sdp_enabled()),
        (internals, "flash_attention", _flash_attention),
        (torch.cuda, "is_current_stream_capturing", _is_capturing),
        (torch.Tensor, "tolist", _tolist),
    ]
    attention._flash_agrees.cache_clear()
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield
