// Staged path, between passes: finishes the tree over a row's spans, and turns the totals into the
// row's mean, rstd, FP8 scale or gradient coefficients. The tile's threads each take a run of spans.
#include "tile/reduce.cuh"
#include "norm/statistics.cuh"

constexpr int kSums = kStage == Stage::kScale      ? 1
                      : kStage == Stage::kGradient ? 1 + kCentered
                      : kStage == Stage::kMoments  ? 2
                                                   : 3;
using Totals = Vector<Acc, kSums>;
using Combine = Choose<kStage == Stage::kScale, Largest, Sum>;

// The tree over `count` spans, a power of two. `pending` has a finished subtree for each set bit of i.
DEVICE Totals run_total(const Args& args, const Row& row, i64 first, i64 count) {
  Totals pending[32], total;
  for (i64 i = 0; i < count; i++) {
    total = Totals::each([&](int sum) {
      return first + i < args.spans ? row.read<SpanSums>(args, sum * args.spans + first + i) : Acc(0);
    });
    int level = 0;
    for (; i >> level & 1; level++) total = Combine{}(pending[level], total);
    pending[level] = total;
  }
  return total;
}

// From the sums about an estimate of the mean. Where they left the range, or the estimate was more than three
// deviations off, so that the variance has cancelled, the row goes on to the refined stages.
DEVICE void write_from_moments(const Args& args, const Row& row, Statistics statistics, Acc squares, Acc sum) {
  const Acc rest = divide(sum, Acc(args.cols)), about_estimate = multiply_add(squares, args.inverse_cols, args.eps);
  const Acc variance = subtract(about_estimate, multiply(rest, rest));
  const bool is_in_range = variance >= kSmallestSafe && about_estimate <= kLargestSafe;
  if (magnitude(rest) <= kLargestSafe) statistics.refine(rest);
  row.write<Mean>(args, statistics.mean);
  row.write<Rstd>(args, inverse_sqrt(variance));
  row.write<Refinement>(args, statistics.missed);
  row.write<Refinement>(args, Acc(!is_in_range || about_estimate > multiply(variance, Acc(10))), 1);
}

KERNEL(row_totals, RowTile::kThreads, kBlocksPerSm) {
  const RowTile tile(args);
  SpanReducer<RowTile, kSums> reduce(tile);
  i64 run = 1;
  while (run * RowTile::kLanes * RowTile::kWarps < args.spans) run *= 2;
  wait_for_previous_kernel();
  let_next_kernel_start();

  const Row row = taking_part(args, Row(args, tile.row_in(block_index())));
  // Read before the sum, whose barrier or shuffles keep the leader from writing them too early.
  Statistics statistics{kStage == Stage::kMean ? Acc(0) : row.read<Mean>(args)};
  if constexpr (kStage == Stage::kRefinedRstd) statistics.missed = row.read<Refinement>(args);
  Totals parts[1] = {run_total(args, row, (tile.warp * RowTile::kLanes + tile.lane) * run, run)};
  const Totals totals = reduce(parts, Combine{});

  const auto sum_at = [&](Acc scale) { return totals.at[(scale == 1 ? 0 : scale < 1 ? 1 : 2) % kSums]; };
  constexpr bool kForMean = kStage == Stage::kMean || kStage == Stage::kRefinedMean;
  constexpr bool kForRstd = kStage == Stage::kRstd || kStage == Stage::kRefinedRstd;
  if constexpr (kStage == Stage::kMean) statistics.mean = mean_from(args, sum_at);
  if constexpr (kStage == Stage::kRefinedMean) statistics.refine(mean_from(args, sum_at));
  if constexpr (kForRstd) statistics.rstd = rstd_from(args, statistics.missed, sum_at);
  if (!tile.leads()) return;
  if constexpr (kStage == Stage::kMoments) write_from_moments(args, row, statistics, totals.at[0], totals.at[1 % kSums]);
  if constexpr (kForMean) row.write<Mean>(args, statistics.mean);
  if constexpr (kForRstd) row.write<Rstd>(args, statistics.rstd);
  if constexpr (kStage == Stage::kRstd || kStage == Stage::kRefinedMean) row.write<Refinement>(args, statistics.missed);
  if constexpr (kStage == Stage::kRstd) row.write<Refinement>(args, Acc(statistics.is_far()), 1);
  if constexpr (kStage == Stage::kScale) row.write<ScaleOut>(args, fp8_scale(totals.at[0]));
  if constexpr (kStage == Stage::kScale) row.write<Amax>(args, totals.at[0]);
  if constexpr (kStage == Stage::kGradient)
    UNROLL for (int i = 0; i < kSums; i++) row.write<RowSums>(args, totals.at[i], i);
}
