// GroupNorm forward, last pass: y from the statistics.
#include "groups/patch.cuh"

KERNEL(group_forward, RowTile::kThreads, kBlocksPerSm) {
  // Last block first: what the first pass read last is still in L2.
  const Patch patch(args, block_count() - 1 - block_index());
  let_next_kernel_start();
  patch.prefetch(args);
  wait_for_previous_kernel();

  const Values mean = patch.statistic<Mean>(args), missed = patch.statistic<Refinement>(args);
  const Values scale = patch.statistic<Rstd>(args) * patch.parameter<Weight>(args, 1);
  const Values offset = patch.parameter<Bias>(args, 0) - missed * scale;
  patch.walk(args, [&](const Step& step, const auto& x, const auto&, bool) {
    Values y = round_to<NormFormat>(multiply_add(x.values(0) - mean, scale, offset));
    if constexpr (kActivates) y = Gating<Values, kPostActivation>(y).value;
    store<Y>(args, step.tile, step.row, 0, y);
  });
}
