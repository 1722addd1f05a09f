// GroupNorm forward, first pass: the sums of x and of its square, for each channel and chunk, in one read.
//
// A thread sums its few values about the first of them, where nothing can cancel much. The threads of a channel move
// their sums to the chunk's mean, and add them there. Only that one result is moved to the group's pivot in float64,
// in which the sums of all chunks can simply be added. Most GPUs run float64 at 1/64 of the rate.
#include "groups/patch.cuh"

// Of some values less their pivot, times `scale`.
template <class T> struct Sums {
  T pivot, sum, squares, scale;

  template <class To> DEVICE Sums<To> unscaled() const {
    const auto back = [&](To value) { return scale == 1 ? value : divide(value, convert<To>(scale)); };
    return {convert<To>(pivot), back(convert<To>(sum)), back(back(convert<To>(squares))), 1};
  }

  // The two sums about another pivot, for `count` values. They must be unscaled.
  DEVICE Vector<T, 2> about(T other, T count) const {
    const T shift = subtract(pivot, other), moved = multiply_add(count, shift, sum);
    const T moved_squares = multiply_add(shift, add(sum, moved), squares);
    return Vector<T, 2>::each([&](int which) { return which ? moved_squares : moved; });
  }
};

// What one thread has summed, for each of its channels.
struct Moments {
  Values pivot = Acc(0), sum = Acc(0), squares = Acc(0), scale = Acc(1);
  int count = 0;

  template <bool kIsScaled> DEVICE void read(const Args& args, const Patch& patch) {
    // A difference is scaled up after it is taken, and down before, so that neither step overflows.
    const Values down = Values::each([&](int i) { return smaller(scale.at[i], Acc(1)); });
    const Values up = Values::each([&](int i) { return larger(scale.at[i], Acc(1)); });
    sum = squares = Acc(0);
    count = 0;
    patch.walk<kIsScaled ? 1 : kBatch>(args, [&](const Step& step, const auto& x, const auto&, bool is_first) {
      const Values values = x.values(0);
      if (is_first) pivot = kChannelsLast ? values : values.at[0];
      const Values from_pivot = step.held(kIsScaled ? (values * down - pivot * down) * up : values - pivot);
      sum = sum + from_pivot;
      squares = multiply_add(from_pivot, from_pivot, squares);
      count += step.count();
    });
  }

  // Gives a scale to each channel whose squares have left the range, and says whether there was one. Squares that
  // underflow matter only beside an eps that is as small.
  DEVICE bool choose_scales(const Args& args) {
    bool is_extreme = false;
    UNROLL for (int i = 0; i < kElements; i++) {
      const Acc total = of_channel(squares, i);
      scale.at[i] = !(total <= kLargestSafe) ? kScaleDown : add(total, args.eps) < kSmallestSafe ? kScaleUp : 1;
      is_extreme |= scale.at[i] != 1;
    }
    return is_extreme;
  }

  DEVICE Sums<Acc> of(int i) const { return {pivot.at[i], of_channel(sum, i), of_channel(squares, i), scale.at[i]}; }
};

// A channel's two sums about its group's pivot. `total(term)` adds `term(sums, count)` up over the channel's threads,
// and `any(condition)` tells whether it holds for any thread that must take the same branch.
template <class Total, class Any> DEVICE Vector<double, 2> merged(Acc group_pivot, Total total, Any any) {
  const auto in_float64 = [&] {
    return total([&](const Sums<Acc>& sums, int count) {
      return sums.template unscaled<double>().about(convert<double>(group_pivot), count);
    });
  };
  if constexpr (kSame<Acc, double>) return in_float64();

  // The sum about the group's pivot, the number of values, and the number of threads that have scaled theirs.
  const auto first = total([&](const Sums<Acc>& sums, int count) {
    const Acc terms[] = {sums.about(group_pivot, Acc(count)).at[0], Acc(count), Acc(sums.scale != 1)};
    return Vector<Acc, 3>::each([&](int i) { return terms[i]; });
  });
  const Acc count = first.at[1], mean = multiply_add(first.at[0], rough_reciprocal(larger(count, Acc(1))), group_pivot);
  const auto second = total([&](const Sums<Acc>& sums, int own) { return sums.about(mean, Acc(own)); });
  if (any(first.at[2] > 0 || !(second.at[1] <= kLargestSafe))) return in_float64();  // it holds any float32's square
  const Sums<Acc> whole{mean, second.at[0], second.at[1], 1};
  return whole.template unscaled<double>().about(convert<double>(group_pivot), convert<double>(count));
}

KERNEL(group_moments, RowTile::kThreads, kBlocksPerSm) {
  const Patch patch(args, block_index());
  const RowTile tile(args);
  let_next_kernel_start();
  wait_for_previous_kernel();

  // The channel whose sums this thread helps to merge. Its group's pivot is asked for now, to arrive during the read.
  const int merged_element = kChannelsLast ? tile.row % kElements : 0;
  const u32 channel = patch.channel(args, merged_element);
  const Acc pivot = group_pivot<Acc>(args, patch.sample, channel < channel_count(args) ? channel / kChannelsOfGroup : 0);

  Moments moments;
  moments.read<false>(args, patch);
  // For float64, group_totals reads a group again if it must.
  if (!kSame<Acc, double> && moments.choose_scales(args)) moments.read<true>(args, patch);

  if constexpr (kChannelsLast) {
    static_assert(!kChannelsLast || (RowTile::kRows % 4 == 0 && RowTile::kRows >= kElements));
    struct alignas(16) OfThreads {
      Sums<Acc> sums[RowTile::kRows][kElements][RowTile::kLanes];
      int counts[RowTile::kRows];
    };
    auto& of_threads = shared<OfThreads>();
    UNROLL for (int i = 0; i < kElements; i++) of_threads.sums[tile.row][i][tile.lane] = moments.of(i);
    if (tile.lane == 0) of_threads.counts[tile.row] = moments.count;
    block_barrier();
    if (tile.row >= kElements) return;
    const auto total = [&](auto term) {
      decltype(term(Sums<Acc>{}, 0)) sum(0);
      NO_UNROLL for (int first = 0; first < RowTile::kRows; first += 4)  // all at once would not fit the registers
        UNROLL for (int row = first; row < first + 4; row++)
          sum = sum + term(of_threads.sums[row][merged_element][tile.lane], of_threads.counts[row]);
      return sum;
    };
    patch.store_chunk_sums(args, channel, merged(pivot, total, [](bool condition) { return condition; }));
  } else {
    const auto total = [&](auto term) { return lane_tree<1, RowTile::kLanes>(term(moments.of(0), moments.count), Sum{}); };
    const auto sums = merged(pivot, total, [](bool condition) { return warp_any(condition); });
    if (tile.lane == 0) patch.store_chunk_sums(args, channel, sums);
  }
}
