// Staged backward, last pass: dx from each row's sums. A block walks the rows of one span and also
// takes the first stage of the sums for dweight and dbias, which saves reading x and dy a third time.
#include "norm/walk.cuh"

KERNEL(staged_backward, RowTile::kThreads, kBlocksPerSm) {
  const Share share = Share::of_span(args, block_index());
  const RowTile tile(args, share.span);
  ParameterGradients<RowTile> gradients;

  walk_rows(args, tile, share, gradients, [&](const Row& row, auto& held, auto& parameters) {
    const auto sums = GradientSums::each([&](int i) { return row.read<RowSums>(args, i); });
    UNROLL for (int k = 0; k < RowTile::kVectors; k++) {
      held.add_to(gradients, args, parameters, k);
      held.store(args, tile, row, parameters, sums, gradients, k);
    }
  });
}
