// GroupNorm forward, first pass: the sums of x and of its square, for each channel and chunk, in one read.
//
// A thread sums its few values about the first of them, where nothing can cancel much. It then moves those sums
// to the group's pivot in float64, in which the sums of all threads can simply be added.
#include "groups/patch.cuh"

template <class T> struct Moments {
  Vector<T, kElements> pivot = T(0), sum = T(0), squares = T(0);
  int count = 0;

  template <int kAtOnce> DEVICE void read(const Args& args, const Patch& patch) {
    patch.walk<kAtOnce>(args, [&](const Step& step, const auto& x, const auto&, bool is_first) {
      const auto values = x.template values<T>(0);
      if (is_first) pivot = kChannelsLast ? values : values.at[0];
      const auto from_pivot = step.held(values - pivot);
      sum = sum + from_pivot;
      squares = multiply_add(from_pivot, from_pivot, squares);
      count += step.count();
    });
  }

  // Squares that underflow matter only beside an eps that is as small.
  DEVICE bool is_in_range(const Args& args) const {
    bool is_safe = true;
    UNROLL for (int i = 0; i < kChannelsOfThread; i++) {
      const T total = of_channel(squares, i);
      is_safe &= total <= kLargestSafe && add(total, args.eps) >= kSmallestSafe;
    }
    return is_safe;
  }

  DEVICE Vector<double, 2> about(double other, int i) const {
    const double shift = subtract(convert<double>(pivot.at[i]), other), own = convert<double>(of_channel(sum, i));
    const double moved = multiply_add(double(count), shift, own);
    const double moved_squares = multiply_add(shift, add(own, moved), convert<double>(of_channel(squares, i)));
    return Vector<double, 2>::each([&](int which) { return which ? moved_squares : moved; });
  }
};

KERNEL(group_moments, RowTile::kThreads, kBlocksPerSm) {
  const Patch patch(args, block_index());
  let_next_kernel_start();
  wait_for_previous_kernel();

  Vector<double, 2> sums[kChannelsOfThread];
  const auto keep = [&](const auto& moments) {
    const auto pivots = patch.by_channel<kChannelsAlike>(args, [&](u32 channel) {
      return group_pivot(args, patch.sample, channel / kChannelsOfGroup);
    });
    UNROLL for (int i = 0; i < kChannelsOfThread; i++) sums[i] = moments.about(pivots.at[i], i);
  };
  Moments<Acc> moments;
  moments.read<kBatch>(args, patch);
  if (kSame<Acc, double> || moments.is_in_range(args)) {
    keep(moments);
  } else {  // float64 holds the square of any float32
    Moments<double> wide;
    wide.read<1>(args, patch);
    keep(wide);
  }
  patch.store_sums(args, [&](int i) { return sums[i]; });
}
