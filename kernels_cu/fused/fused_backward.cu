// dx and the parameters' gradients in one pass. The kernel is persistent: a few blocks an SM walk
// the rows, read x and dy once, write dx, and keep their sums for those gradients in registers.
// Each walker then writes one row of partial sums, for gamma_beta_backward to add up.
#include "norm/walk.cuh"

KERNEL(fused_backward, RowTile::kThreads, kBlocksPerSm) {
  const Share share = Share::of_rows(args, block_index() / RowTile::kCluster);
  const RowTile tile(args);
  SpanReducer<RowTile, kRowSums> reduce(tile);
  ParameterGradients<RowTile> gradients;

  walk_rows(args, tile, share, gradients, [&](const Row& row, auto& held, auto& parameters) {
    GradientSums parts[RowTile::kVectors];
    UNROLL for (int k = 0; k < RowTile::kVectors; k++) {
      parts[k] = held.sums(args, tile, parameters, k);
      held.add_to(gradients, args, parameters, k);
    }
    const GradientSums sums = reduce(parts);
    held.stay_packed(args);
    parameters.stay_packed(args);
    UNROLL for (int k = 0; k < RowTile::kVectors; k++)
      if (!tile.is_idle(k)) held.store(args, tile, row, parameters, sums, gradients, k);
  });
}
