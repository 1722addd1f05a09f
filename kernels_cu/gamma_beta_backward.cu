// The second stage of dweight or dbias, on both paths: adds up the walkers' rows of partial sums and
// rounds to the parameter's dtype. A block takes a narrow strip of columns. No rows give zeros.
#include "column_sums.cuh"

KERNEL(gamma_beta_backward, ColumnTile::kThreads, kBlocksPerSm) {
  const Share share = Share::of_strip(args, block_index());
  const ColumnTile tile(args, share.span);
  ColumnSums<Gradient, ColumnTile> sums;
  let_next_kernel_start();
  wait_for_previous_kernel();

  for (Index deal = 0; deal * ColumnTile::kRows < Index(args.rows); deal += kBatch) {
    Fragment<Partials, ColumnTile> partials[kBatch];
    UNROLL for (int i = 0; i < kBatch; i++)
      partials[i].load(args, tile, Row(args, tile.row_in(deal + i), share.group));
    UNROLL for (int i = 0; i < kBatch; i++) sums.add(0, partials[i].values(0));
  }
  sums.store(args, tile, share.group);
}
