// The second stage of the parameters' gradients, on both paths: adds up the walkers' rows of partial
// sums and rounds to the parameter's dtype. A block takes a narrow strip of columns of one gradient.
// Gradients of one shape share a launch. No rows give zeros.
#include "tile/column_sums.cuh"

// Takes this block if it is one of this gradient's, and otherwise counts those off.
template <class Partials, class Gradient> DEVICE bool add_up(const Args& args, u32& block) {
  if constexpr (!Gradient::kPresent) return false;
  if (const u32 blocks = u32(args.spans * args.groups); kGradients > 1 && block >= blocks) return block -= blocks, false;
  const Share share = Share::of_strip(args, block);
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
  return true;
}

KERNEL(gamma_beta_backward, ColumnTile::kThreads, kBlocksPerSm) {
  u32 block = block_index();
  if (add_up<DweightPartials, Dweight>(args, block)) return;
  if (add_up<DbiasPartials, Dbias>(args, block)) return;
  if (add_up<DgainPartials, Dgain>(args, block)) return;
  if (add_up<DshiftPartials, Dshift>(args, block)) return;
  add_up<DxScalePartials, DxScale>(args, block);
}
