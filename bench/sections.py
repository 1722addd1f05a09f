"""Every section, in the order in which they run."""

from . import accuracy, chains, context, host, kernels, lengths, mlp, model

SECTIONS = {
    "host": host.SECTION,
    "lengths": lengths.SECTION,
    **kernels.SECTIONS,
    "chains": chains.SECTION,
    "context": context.SECTION,
    "accuracy": accuracy.SECTION,
    "model": model.SECTION,
    "mlp": mlp.SECTION,
}
