// GroupNorm backward, first pass: the sums of dnorm and of dnorm * xhat, for each channel and chunk. They give the
// parameters' gradients, and with the weight they give the two means that dx needs.
#include "groups/gradient.cuh"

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
  patch.store_sums(args, [&](int i) {
    return Vector<Acc, 2>::each([&](int which) { return of_channel(which ? products : sum, i); });
  });
}
