// GroupNorm backward, last pass: dx from each group's means of g and of g * xhat, where g is dnorm * weight.
#include "groups/gradient.cuh"

KERNEL(group_backward, RowTile::kThreads, kBlocksPerSm) {
  // Last block first: what the first pass read last is still in L2.
  const Patch patch(args, block_count() - 1 - block_index());
  let_next_kernel_start();
  patch.prefetch(args);
  wait_for_previous_kernel();

  const NormAgain norm(args, patch);
  const Values mean_of_g = patch.statistic<RowSums>(args, 2, 0), mean_of_product = patch.statistic<RowSums>(args, 2, 1);
  patch.walk(args, [&](const Step& step, const auto& x, const auto& dy, bool) {
    const Values xhat = norm.xhat(x.values(0)), dnorm = norm.dnorm(xhat, dy.values(0));
    const Values dvalues = dnorm * norm.weight - multiply_add(xhat, mean_of_product, mean_of_g);
    store<Dx>(args, step.tile, step.row, 0, dvalues * norm.rstd);
  });
}
