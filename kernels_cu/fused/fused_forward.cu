// y = xhat * weight + bias, and the row's statistics, in one pass: the row is read once and stays
// in registers. A block, or a cluster, takes RowTile::kRows rows.
#include "norm/forward_row.cuh"

KERNEL(fused_forward, RowTile::kThreads, kBlocksPerSm) {
  const RowTile tile(args);
  const Row row = Row(args, tile.row_in(block_index() / RowTile::kCluster)).within_grid<RowTile>();
  SpanReducer<RowTile, 1> reduce(tile);
  let_next_kernel_start();
  if (int(block_index()) < kEarlyBlocks) ForwardInput<RowTile>::prefetch(args, tile, row);
  wait_for_previous_kernel();

  ForwardInput<RowTile> input(args, tile, row);
  Parameters<RowTile> parameters;
  parameters.load(args, tile, row);
  input.load_rotation(args, row);
  if constexpr (kLooksAhead) {  // for the block that will take this one's place
    const Index deal = (block_index() + kSmCount * kBlocksPerSm) / RowTile::kCluster;
    ForwardInput<RowTile>::prefetch(args, tile, Row(args, tile.row_in(deal)));
  }
  const float given_scale = row.read<Scale>(args);
  input.combine(args, row);
  const Statistics statistics = statistics_of(args, input, reduce);

  const auto y_at = [&](int k) { return input.y(args, parameters, statistics, k); };
  if constexpr (kScaleFormat != ScaleFormat::kFloat32) {
    Microscaler<RowTile>(args, tile, row).store(y_at);
  } else if constexpr (kFp8Largest > 0) {
    Quantizer<RowTile> quantizer(args, tile, row, y_at);
    constexpr bool kScalesRow = ScaleOut::kPresent && kScaleBlock == 0;
    const Acc largest = kScalesRow || Amax::kPresent ? quantizer.largest_in_span(reduce) : 0;
    const float scale = kScalesRow ? fp8_scale(largest) : given_scale;
    quantizer.store(args, row, scale);
    if (Amax::kPresent && tile.leads()) row.write<Amax>(args, largest);
    if (kScalesRow && tile.leads()) row.write<ScaleOut>(args, scale);
  } else {
    UNROLL for (int k = 0; k < RowTile::kVectors; k++)
      if (!tile.is_idle(k)) store_y(args, tile, row, k, y_at(k));
  }
  if (tile.leads()) {
    row.write<Rstd>(args, statistics.rstd);
    row.write<Mean>(args, statistics.mean);
  }
}
