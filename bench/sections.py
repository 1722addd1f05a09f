"""Every section, in the order in which they run."""

from . import accuracy, blocks, chains, context, fused_models, host, kernels, lengths, mlp, model, xla

SECTIONS = {
    "host": host.SECTION,
    "lengths": lengths.SECTION,
    **kernels.SECTIONS,
    "chains": chains.SECTION,
    "context": context.SECTION,
    "accuracy": accuracy.SECTION,
    "model": model.SECTION,
    "blocks": blocks.SECTION,
    "fused_models": fused_models.SECTION,
    "mlp": mlp.SECTION,
    "jax": xla.SECTION,
}
