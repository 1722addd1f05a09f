// GroupNorm backward, first pass: the sums of dnorm and of dnorm * xhat, for each channel and chunk. They give the
// parameters' gradients, and with the weight they give the two means that dx needs.
#include "groups/gradient.cuh"

using Sums = Vector<Acc, 2>;

// Adds up the threads' two sums for each channel, and stores them. Every thread of the block must call this.
template <class SumsOf> DEVICE void store_sums(const Args& args, const Patch& patch, SumsOf sums_of) {
  const RowTile tile(args);
  if constexpr (kChannelsLast) {
    struct alignas(16) OfThreads { Sums at[RowTile::kRows][kElements][RowTile::kLanes]; };
    auto& of_threads = shared<OfThreads>().at;
    UNROLL for (int i = 0; i < kElements; i++) of_threads[tile.row][i][tile.lane] = sums_of(i);
    block_barrier();
    for (int i = tile.row; i < kElements; i += RowTile::kRows) {
      Sums total = of_threads[0][i][tile.lane];
      for (int row = 1; row < RowTile::kRows; row++) total = total + of_threads[row][i][tile.lane];
      patch.store_chunk_sums(args, patch.channel(args, i), total);
    }
  } else {
    const Sums total = lane_tree<1, RowTile::kLanes>(sums_of(0), Sum{});
    if (tile.lane == 0) patch.store_chunk_sums(args, patch.channel(args, 0), total);
  }
}

KERNEL(group_gradient_sums, RowTile::kThreads, kBlocksPerSm) {
  const Patch patch(args, block_index());
  let_next_kernel_start();
  patch.prefetch(args);
  wait_for_previous_kernel();

  const NormAgain norm(args, patch);
  Values sum(0), products(0);
  patch.walk(args, [&](const Step& step, const auto& x, const auto& dy, bool) {
    const Values xhat = step.held(norm.xhat(x.values(0))), dnorm = norm.dnorm(xhat, dy.values(0));
    sum = sum + dnorm;
    products = multiply_add(dnorm, xhat, products);
  });
  store_sums(args, patch, [&](int i) {
    return Sums::each([&](int which) { return of_channel(which ? products : sum, i); });
  });
}
