// GroupNorm, between its passes: adds up the chunks' sums in float64, always in one order. Each row of the tile takes
// one group of one sample, for its statistics or for dx; or for the parameters one channel, over all samples.
// The parameters' blocks come after the groups', and at Stage::kParameters there are no others.
#include "groups/patch.cuh"

using Totals = Vector<double, 2>;

// Of `term(i)` for i below `count`. Every thread of the block must call this, and gets its row's result.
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

DEVICE double positions_of(const Args& args) {
  double positions = kChannelsLast ? 1 : args.cols;
  UNROLL for (int d = 1; kChannelsLast && d < kRowDims; d++) positions = multiply(positions, double(args.row_shape[d]));
  return positions;
}

DEVICE Totals means_of(const Args& args, const Totals& totals) {
  return Totals::each([&](int i) { return divide(totals.at[i], multiply(positions_of(args), double(kChannelsOfGroup))); });
}

DEVICE double variance_of(const Totals& means) { return subtract(means.at[1], multiply(means.at[0], means.at[0])); }

// `means` are those of (x - pivot) * scale, and of its square.
DEVICE void write_statistics(const Args& args, u32 sample, u32 group, double pivot, const Totals& means, double scale) {
  const double variance = variance_of(means), offset = divide(means.at[0], scale);
  // Rounding may leave it just below zero. One that is infinite becomes NaN, where it would make every xhat zero.
  const double safe = add(variance < 0 ? 0 : variance, subtract(variance, variance));
  const double eps = multiply(multiply(convert<double>(args.eps), scale), scale);
  const Acc mean = convert<Acc>(add(pivot, offset));
  write_entry<Mean>(args, sample, group, mean);
  write_entry<Refinement>(args, sample, group, convert<Acc>(add(subtract(pivot, convert<double>(mean)), offset)));
  write_entry<Rstd>(args, sample, group, convert<Acc>(multiply(rough_rsqrt(add(safe, eps)), scale)));
}

DEVICE double element_of_group(const Args& args, u32 sample, u32 group, i64 number) {
  const i64* const strides = args.strides[X::kSlot];
  const i64 channel = i64(group) * kChannelsOfGroup + number % kChannelsOfGroup, position = number / kChannelsOfGroup;
  i64 offset = sample * strides[0] + channel * strides[kChannelsLast ? kRowDims : 1];
  if constexpr (kChannelsLast) offset += Position<kRowDims - 1>(position, args.row_shape + 1).offset(strides + 1);
  else offset += Position<kColDims>(position, args.col_shape).offset(strides + kRowDims);
  return read_at<double, X::Format>(args.addresses[X::kSlot] + offset);
}

// Float64 holds the squares of every narrower format, but not its own. Where those have left the range, the tile's row
// reads its whole group again, scaled by a power of two, which this returns. That is slow, and rare.
DEVICE double rescale(const Args& args, const RowTile& tile, u32 sample, u32 group, double pivot, Totals& means) {
  const double variance = add(variance_of(means), convert<double>(args.eps));
  const bool is_extreme = sample < args.rows && !(variance >= kSmallestSafe && variance <= kLargestSafe);
  if (!warp_any(is_extreme)) return 1;
  if constexpr (RowTile::kWarps > 1) block_barrier();  // every warp has read the last sums from shared memory
  const double scale = variance < kSmallestSafe ? kScaleUp : kScaleDown;
  const Totals totals = total_of(tile, is_extreme ? i64(positions_of(args)) * kChannelsOfGroup : 0, [&](i64 number) {
    const double x = element_of_group(args, sample, group, number);
    // In this order neither step overflows.
    const double scaled = scale < 1 ? subtract(multiply(x, scale), multiply(pivot, scale)) : multiply(subtract(x, pivot), scale);
    return Totals::each([&](int i) { return i ? multiply(scaled, scaled) : scaled; });
  });
  if (is_extreme) means = means_of(args, totals);
  return is_extreme ? scale : 1;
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
    const double pivot = kStage == Stage::kRstd && count ? group_pivot<double>(args, sample, group) : 0;
    const Totals totals = total_of(tile, count, [&](i64 i) {
      const Totals term = ChunkSums::load(sums + i * ChunkSums::kBytes).unpack<double>();
      if constexpr (kStage == Stage::kRstd) return term;
      else return term * convert<double>(read_entry<Weight>(args, 0, first_channel + u32(i) % kChannelsOfGroup, 1));
    });
    Totals means = means_of(args, totals);
    double scale = 1;
    if constexpr (kStage == Stage::kRstd && kSame<Acc, double>) scale = rescale(args, tile, sample, group, pivot, means);
    if (!is_live || !tile.leads()) return;
    if constexpr (kStage == Stage::kRstd) write_statistics(args, sample, group, pivot, means, scale);
    else UNROLL for (int i = 0; i < 2; i++) write_entry<RowSums>(args, sample, 2 * group + i, convert<Acc>(means.at[i]));
  }
}
