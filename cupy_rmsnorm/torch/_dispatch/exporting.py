"""Whether the trace that is under way is an export's. Dynamo takes the answers as constants."""

import torch

from .internals import constant_under_dynamo


@constant_under_dynamo
def is_exporting() -> bool:
    """Traced in line, torch 2.11's own function says yes under torch.compile too."""
    return torch.__version__ >= "2.7" and torch.compiler.is_exporting()


@constant_under_dynamo
def may_be_exporting() -> bool:
    """Torch 2.6 cannot tell exporting from compiling."""
    return torch.__version__ < "2.7" or torch.compiler.is_exporting()
