// Staged forward, last pass: y from the statistics. At Stage::kScale it writes, in place of y, each
// span's largest magnitude, from which a row's FP8 scale follows.
#include "norm/forward_row.cuh"

KERNEL(staged_forward, RowTile::kThreads, kBlocksPerSm) {
  // Last block first: what the previous pass read last is still in L2.
  const Share share = Share::of_span(args, block_count() - 1 - block_index());
  const RowTile tile(args, share.span);
  const Row row(args, tile.row_in(share.walker));
  wait_for_previous_kernel();
  let_next_kernel_start();

  ForwardInput<RowTile> input(args, tile, row);
  Parameters<RowTile> parameters;
  parameters.load(args, tile, row);
  input.load_rotation(args, row);
  const Statistics statistics{row.read<Mean>(args), row.read<Rstd>(args), row.read<Refinement>(args)};
  const float scale = row.read<Scale>(args);
  input.combine(args, row);

  const auto y_at = [&](int k) { return input.y(args, parameters, statistics, k); };
  if constexpr (kStage == Stage::kScale) {
    SpanReducer<RowTile, 1> reduce(tile);
    const Acc largest = Quantizer<RowTile>(args, tile, row, y_at).largest_in_span(reduce);
    if (tile.leads()) row.write<SpanSums>(args, largest, share.span);
  } else if constexpr (kScaleFormat != ScaleFormat::kFloat32) {
    Microscaler<RowTile>(args, tile, row).store(y_at);
  } else if constexpr (kFp8Largest > 0) {
    Quantizer<RowTile>(args, tile, row, y_at).store(args, row, scale);
  } else {
    UNROLL for (int k = 0; k < RowTile::kVectors; k++) store_y(args, tile, row, k, y_at(k));
  }
}
