// GroupNorm, between its passes: adds up the chunks' sums in float64, always in one order. Each row of the tile takes
// one group of one sample, for its statistics or for dx; or for the parameters one channel, over all samples.
// The parameters' blocks come after the groups', and at Stage::kParameters there are no others.
#include "groups/patch.cuh"

using Totals = Vector<double, 2>;

// Of `term(i)` for i below `count`. Every thread of the block must call this, and a row's first gets the result.
template <class F> DEVICE Totals total_of(const RowTile& tile, i64 count, F term) {
  constexpr int kThreads = RowTile::kLanes * RowTile::kWarps;
  Totals total(0);
  for (i64 first = tile.warp * RowTile::kLanes + tile.lane; first < count; first += kBatch * kThreads) {
    Totals terms[kBatch];
    UNROLL for (int i = 0; i < kBatch; i++) terms[i] = first + i * kThreads < count ? term(first + i * kThreads) : 0;
    total = total + tree(terms, Sum{});
  }
  total = lane_tree<1, RowTile::kLanes>(total, Sum{});
  if constexpr (RowTile::kWarps > 1) {
    struct OfWarps { Totals at[RowTile::kWarps]; };
    if (tile.lane == 0) shared<OfWarps>().at[tile.warp] = total;
    block_barrier();
    OfWarps of_warps = shared<OfWarps>();
    total = tree(of_warps.at, Sum{});
  }
  return total;
}

DEVICE void write_statistics(const Args& args, u32 sample, u32 group, double pivot, const Totals& means) {
  const double variance = subtract(means.at[1], multiply(means.at[0], means.at[0]));
  // Rounding may leave it just below zero. One that has overflowed becomes NaN, where it would make every xhat zero.
  const double safe = add(variance < 0 ? 0 : variance, subtract(variance, variance));
  const Acc mean = convert<Acc>(add(pivot, means.at[0]));
  write_entry<Mean>(args, sample, group, mean);
  write_entry<Refinement>(args, sample, group, convert<Acc>(add(subtract(pivot, convert<double>(mean)), means.at[0])));
  write_entry<Rstd>(args, sample, group, convert<Acc>(rough_rsqrt(add(safe, convert<double>(args.eps)))));
}

KERNEL(group_totals, RowTile::kThreads, kBlocksPerSm) {
  const RowTile tile(args);
  const i64 groups = args.rows * args.groups;
  const u32 blocks_of_groups = kStage == Stage::kParameters ? 0 : (groups + RowTile::kRows - 1) / RowTile::kRows;
  const bool takes_parameters = (Dweight::kPresent || Dbias::kPresent) && block_index() >= blocks_of_groups;
  const i64 unit = i64(block_index() - (takes_parameters ? blocks_of_groups : 0)) * RowTile::kRows + tile.row;
  let_next_kernel_start();
  wait_for_previous_kernel();

  if (takes_parameters) {
    const bool is_live = unit < channel_count(args);
    const Totals totals = total_of(tile, is_live ? args.rows * args.spans : 0, [&](i64 i) {
      return ChunkSums::load(chunk_sums_of(args, i / args.spans, i % args.spans, unit)).unpack<double>();
    });
    if (!is_live || !tile.leads()) return;
    write_entry<Dbias>(args, 0, unit, convert<Acc>(totals.at[0]));
    write_entry<Dweight>(args, 0, unit, convert<Acc>(totals.at[1]));
  } else if constexpr (kStage != Stage::kParameters) {
    const u32 sample = unit / args.groups, group = unit % args.groups, first_channel = group * kChannelsOfGroup;
    const bool is_live = sample < args.rows;
    const i64 count = is_live ? args.spans * kChannelsOfGroup : 0;
    const char* const sums = chunk_sums_of(args, sample, 0, first_channel);
    const double pivot = kStage == Stage::kRstd && count ? group_pivot(args, sample, group) : 0;
    const Totals totals = total_of(tile, count, [&](i64 i) {
      const Totals term = ChunkSums::load(sums + i * ChunkSums::kBytes).unpack<double>();
      if constexpr (kStage == Stage::kRstd) return term;
      else return term * convert<double>(read_entry<Weight>(args, 0, first_channel + u32(i) % kChannelsOfGroup, 1));
    });
    if (!is_live || !tile.leads()) return;
    double elements = kChannelsOfGroup * (kChannelsLast ? 1 : args.cols);
    UNROLL for (int d = 1; kChannelsLast && d < kRowDims; d++) elements = multiply(elements, double(args.row_shape[d]));
    const Totals means = Totals::each([&](int i) { return divide(totals.at[i], elements); });
    if constexpr (kStage == Stage::kRstd) write_statistics(args, sample, group, pivot, means);
    else UNROLL for (int i = 0; i < 2; i++) write_entry<RowSums>(args, sample, 2 * group + i, convert<Acc>(means.at[i]));
  }
}
