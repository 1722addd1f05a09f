"""The private names of torch's that watching a module's forward needs."""

import torch
from torch import Tensor

# Those whose Python functions only lead to an operator, or only keep Dynamo's books.
PLUMBING_HOMES = ("torch._tensor", "torch._VF", "torch._dynamo.mutation_guard")


# The home and the name of the function that strikes a module from those books when it is freed.
DYNAMOS_CALLBACK = "torch._dynamo.utils", "<lambda>"


def is_flattened(parameter: Tensor) -> bool:
    """Whether FSDP1 has made it a piece of a flat buffer, so that between calls its shape means nothing."""
    return bool(getattr(parameter, "_fsdp_flattened", False))


def autocast_widens_rms_norm() -> bool:
    """Whether F.rms_norm computes and returns float32 under CUDA autocast, as it does from torch 2.12."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA"))
