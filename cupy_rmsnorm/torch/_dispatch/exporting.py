"""Whether the trace that is under way is an export's. Dynamo takes the answers as constants."""

import torch

from .internals import constant_under_dynamo, dynamo_is_exporting


@constant_under_dynamo
def is_exporting() -> bool:
    """Traced in line, torch 2.11's own function says yes under torch.compile too."""
    return torch.__version__ >= "2.7" and (torch.compiler.is_exporting() or dynamo_is_exporting())


@constant_under_dynamo
def may_be_exporting() -> bool:
    """Torch 2.6 cannot tell exporting from compiling."""
    return torch.__version__ < "2.7" or is_exporting()
