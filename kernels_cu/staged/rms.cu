// Staged forward, first pass: each span's sum of squares (or plain sum, for the mean), by block
// reduction. Whether the row needs rescaling is not known yet, so the sum is taken at all three scales.
#include "norm/forward_row.cuh"

KERNEL(rms, RowTile::kThreads, kBlocksPerSm) {
  const Share share = Share::of_span(args, block_index());
  const RowTile tile(args, share.span);
  SpanReducer<RowTile, 3> reduce(tile);
  wait_for_previous_kernel();
  let_next_kernel_start();

  const Row row = taking_part(args, Row(args, tile.row_in(share.walker)));
  ForwardInput<RowTile> input(args, tile, row);
  if constexpr (kRotatesFirst) input.load_rotation(args, row);
  const Acc mean = row.read<Mean>(args);
  input.combine(args, row);

  Vector<Acc, 3> parts[RowTile::kVectors];
  UNROLL for (int k = 0; k < RowTile::kVectors; k++)
    parts[k] = Vector<Acc, 3>::each([&](int i) {
      const Acc scale = i == 0 ? 1 : i == 1 ? kScaleDown : kScaleUp;
      if constexpr (kStage == Stage::kMean) return input.sum(k, scale);
      else if constexpr (kStage == Stage::kRefinedMean) return input.sum_about(k, mean, scale);
      else return i == 0 ? input.sum_of_squares(k, mean, Unscaled{}) : input.sum_of_squares(k, mean, scale);
    });
  const auto sums = reduce(parts);
  if (tile.leads())
    UNROLL for (int i = 0; i < 3; i++) row.write<SpanSums>(args, sums.at[i], i * args.spans + share.span);
}
