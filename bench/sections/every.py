"""Every section, in the order in which they run."""

from . import (
    accuracy,
    blocks,
    calls,
    census,
    chains,
    context,
    decoding,
    fine_tuning,
    fused_models,
    groups,
    host,
    idioms,
    kernels,
    lengths,
    mlp,
    model,
    own_graphs,
    projections,
    replay_census,
    stand_ins,
    video_vae,
    xla,
)

SECTIONS = {
    "host": host.SECTION,
    "lengths": lengths.SECTION,
    **kernels.SECTIONS,
    "chains": chains.SECTION,
    "group_norm": groups.SECTION,
    "stand_ins": stand_ins.SECTION,
    "context": context.SECTION,
    "accuracy": accuracy.SECTION,
    "model": model.SECTION,
    "calls": calls.SECTION,
    "decoding_costs": decoding.COSTS_SECTION,
    "decoding": decoding.SECTION,
    "fine_tuning": fine_tuning.SECTION,
    "projections": projections.SECTION,
    "own_graphs": own_graphs.SECTION,
    # Most sections below use torch's profiler, which can slow every later launch in the same process.
    # That would disturb the sections above, whose times are mostly the host's, so those come first.
    "mlp": mlp.SECTION,
    "fused_models": fused_models.SECTION,
    "blocks": blocks.SECTION,
    "idioms": idioms.SECTION,
    "image_models": groups.MODELS_SECTION,
    "video_vae": video_vae.SECTION,
    "census": census.SECTION,
    "replay_census": replay_census.SECTION,
    "jax": xla.SECTION,
}
# No other row may be built beside theirs: they time compiling, use every core, or take most of the GPU's memory.
ALONE = ("host", "lengths", "model", "fused_models", "blocks", "census", "replay_census", "jax")
