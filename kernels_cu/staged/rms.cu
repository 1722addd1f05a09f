// Staged forward, first pass: each span's sum of squares (or plain sum, for the mean), by block
// reduction. Whether the row needs rescaling is not known yet, so the sum is taken at all three scales.
// Stage::kMoments takes both sums at once, unscaled, about an estimate of the mean.
#include "norm/forward_row.cuh"

constexpr int kSums = kStage == Stage::kMoments ? 2 : 3;

DEVICE void sum_span(const Args& args, const Row& row, u32 span) {
  const RowTile tile(args, span);
  SpanReducer<RowTile, kSums> reduce(tile);
  ForwardInput<RowTile> input(args, tile, row);
  if constexpr (kRotatesFirst) input.load_rotation(args, row);
  const Acc mean = row.read<Mean>(args);
  input.combine(args, row);

  Vector<Acc, kSums> parts[RowTile::kVectors];
  UNROLL for (int k = 0; k < RowTile::kVectors; k++)
    parts[k] = Vector<Acc, kSums>::each([&](int i) {
      const Acc scale = i == 0 ? 1 : i == 1 ? kScaleDown : kScaleUp;
      if constexpr (kStage == Stage::kMean) return input.sum(k, scale);
      else if constexpr (kStage == Stage::kRefinedMean) return input.sum_about(k, mean, scale);
      else if (i == 0) return input.sum_of_squares(k, mean, Unscaled{});
      else return kStage == Stage::kMoments ? input.sum_about(k, mean, 1) : input.sum_of_squares(k, mean, scale);
    });
  const auto sums = reduce(parts);
  if (tile.leads())
    UNROLL for (int i = 0; i < kSums; i++) row.write<SpanSums>(args, sums.at[i], i * args.spans + span);
}

KERNEL(rms, RowTile::kThreads, kBlocksPerSm) {
  const Share share = Share::of_span(args, block_index());
  wait_for_previous_kernel();
  let_next_kernel_start();

  const Row row = taking_part(args, Row(args, RowTile(args).row_in(share.walker)));
  if constexpr (kStage == Stage::kRefinedMean || kStage == Stage::kRefinedRstd) {
    // Few rows need these stages, so they have few blocks. Every warp of a block has the same rows.
    if (!warp_any(row.live)) return;
    for (u32 span = share.span; span < args.spans; span += block_count() / u32(args.walkers)) {
      sum_span(args, row, span);
      block_barrier();
    }
  } else {
    sum_span(args, row, share.span);
  }
}
