// Staged backward, first pass: each span's sum of g * xhat (and of g, for a centred norm), by block
// reduction. Caffe2 folds rstd^2 into this coefficient, which overflows on extreme rows.
#include "norm/backward_row.cuh"

KERNEL(internal_gradient, RowTile::kThreads, kBlocksPerSm) {
  // Last block first, so that the next pass starts on what is still in L2.
  const Share share = Share::of_span(args, block_count() - 1 - block_index());
  const RowTile tile(args, share.span);
  const Row row(args, tile.row_in(share.walker), share.group);
  BackwardRow<RowTile> held;
  Parameters<RowTile> parameters;
  wait_for_previous_kernel();
  let_next_kernel_start();

  const GradientSums sums = held.load_and_sum(args, tile, row, parameters);
  if (tile.leads())
    UNROLL for (int i = 0; i < kRowSums; i++) row.write<SpanSums>(args, sums.at[i], i * args.spans + share.span);
}
