// The largest magnitude in a dense array, or NaN if it has one. Each block writes that of its own share, unless that
// is smaller than what is there and kKeepsLarger is set.
#include "mlp/amax.cuh"

// Format and kKeepsLarger.
#include "variant.cuh"

struct Args {
  char *values, *largest;
  i64 count;
};

constexpr int kElements = 16 / sizeof(Format), kAtOnce = 8;

KERNEL(largest_magnitude, 256, 2) {
  const i64 vectors = args.count / kElements, threads = i64(block_count()) * 256;
  const i64 thread = i64(block_index()) * 256 + thread_index();
  wait_for_previous_kernel();

  float largest = 0;
  for (i64 first = thread; first < vectors; first += kAtOnce * threads) {
    Packet<Format, kElements> packets[kAtOnce] = {};
    UNROLL for (int k = 0; k < kAtOnce; k++)
      if (first + k * threads < vectors) packets[k] = packets[k].load(args.values + (first + k * threads) * 16);
    UNROLL for (int k = 0; k < kAtOnce; k++) {
      const auto values = packets[k].unpack<float>();
      UNROLL for (int i = 0; i < kElements; i++) largest = larger_or_nan(largest, magnitude(values.at[i]));
    }
  }
  if (const i64 at = vectors * kElements + thread; at < args.count) {
    const float value = Packet<Format, 1>::load(args.values + at * sizeof(Format)).unpack<float>().at[0];
    largest = larger_or_nan(largest, magnitude(value));
  }
  if (kKeepsLarger && thread_index() == 0) largest = larger_or_nan(largest, load_float(args.largest + 4 * block_index()));
  largest = largest_or_nan_in_block(largest);
  if (thread_index() == 0) store_float(args.largest, block_index(), largest);
}
