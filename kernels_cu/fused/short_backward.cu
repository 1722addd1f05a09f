// The whole backward in one launch and with no workspace, for few rows. The first blocks each sum
// the parameters' gradients down a narrow strip of columns; the others each write dx for a few rows.
// Both read x and dy, and L2 serves whichever comes second.
#include "norm/backward_row.cuh"

static_assert(RowTile::kThreads == ColumnTile::kThreads);
static_assert(!DxScale::kPresent, "a strip lacks the sums along its rows");

DEVICE void sum_strip(const Args& args, u32 block) {
  const Share share = Share::of_strip(args, block);
  const ColumnTile tile(args, share.span);
  ParameterGradients<ColumnTile> gradients;
  Parameters<ColumnTile> parameters;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if constexpr (kFromOutput || kActivates || Gain::kPresent) parameters.load(args, tile, Row(args, 0, share.group));

  for (Index deal = 0; deal * ColumnTile::kRows < Index(args.rows); deal += kBatch) {
    BackwardRow<ColumnTile> held[kBatch];
    UNROLL for (int i = 0; i < kBatch; i++) {
      const Row row(args, tile.row_in(deal + i), share.group);
      held[i].load(args, tile, row);
      held[i].load_rotation(args, tile, row);
      held[i].statistics = read_statistics(args, row);
    }
    UNROLL for (int i = 0; i < kBatch; i++) {
      held[i].prepare(args, tile, parameters);
      held[i].add_to(gradients, args, parameters, 0);
    }
  }
  gradients.store(args, tile, share.walker, share.group);
}

DEVICE void write_rows(const Args& args, u32 block) {
  const Share share = Share::of_rows(args, block);
  const RowTile tile(args);
  const Row row = Row(args, tile.row_in(share.walker), share.group).within_grid<RowTile>();
  BackwardRow<RowTile> held;
  Parameters<RowTile> parameters;
  if (int(block) < kEarlyBlocks) held.prefetch(args, tile, row);
  wait_for_previous_kernel();
  let_next_kernel_start();

  const GradientSums sums = held.load_and_sum(args, tile, row, parameters);
  held.store_dgate(args, tile, row);
  ParameterGradients<RowTile> unused;
  held.stay_packed(args);
  parameters.stay_packed(args);
  UNROLL for (int k = 0; k < RowTile::kVectors; k++) held.store(args, tile, row, parameters, sums, unused, k);
}

KERNEL(short_backward, RowTile::kThreads, kBlocksPerSm) {
  const u32 strips = u32(args.spans * args.groups);
  constexpr bool kSumsColumns = Dweight::kPresent || Dbias::kPresent || Dgain::kPresent || Dshift::kPresent;
  if (kSumsColumns && block_index() < strips) sum_strip(args, block_index());
  else write_rows(args, block_index() - strips);
}
