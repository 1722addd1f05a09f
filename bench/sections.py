"""Every section, in the order in which they run."""

from . import accuracy, host, kernels, mlp, model

SECTIONS = {
    "host": host.SECTION,
    **kernels.SECTIONS,
    "accuracy": accuracy.SECTION,
    "model": model.SECTION,
    "mlp": mlp.SECTION,
}
