// What a scale that is known beforehand needs: values that do not hide an infinity, and their largest magnitude.
#include "device/formats.cuh"

// FP8 would saturate an infinity, so it becomes NaN. No maximum then counts it.
template <class V> DEVICE V finite_or_nan(const V& values) { return multiply_add(values, 0.f, values); }

template <int N> DEVICE float largest_of(const Vector<float, N>& values) {
  float largest = 0;
  UNROLL for (int i = 0; i < N; i++) largest = larger(largest, magnitude(values.at[i]));
  return largest;
}

// Over the lanes whose numbers differ in the bits from kFirst up to kEnd. Every lane must call it.
template <int kFirst = 1, int kEnd = 32> DEVICE float largest_in_lanes(float largest) {
  UNROLL for (int mask = kFirst; mask < kEnd; mask *= 2) largest = larger(largest, shuffle_xor(largest, mask));
  return largest;
}

// Over a block of 256 threads, each of which must call it, once, and gets the result.
DEVICE float largest_or_nan_in_block(float largest) {
  struct OfWarps { float at[8]; };
  UNROLL for (int mask = 1; mask < 32; mask *= 2) largest = larger_or_nan(largest, shuffle_xor(largest, mask));
  if (thread_index() % 32 == 0) shared<OfWarps>().at[thread_index() / 32] = largest;
  block_barrier();
  UNROLL for (int warp = 0; warp < 8; warp++) largest = larger_or_nan(largest, shared<OfWarps>().at[warp]);
  return largest;
}

DEVICE float load_float(const char* array) { return Packet<float, 1>::load(array).unpack<float>().at[0]; }
DEVICE void store_float(char* array, i64 at, float value) { Packet<float, 1>::pack(Vector<float, 1>(value)).store(array + 4 * at); }

// One value for each warp of the grid. Atomics on a single address would take longer than the kernel.
DEVICE void store_amax(char* array, float largest) {
  largest = largest_in_lanes(largest);
  if (thread_index() % 32 == 0) store_float(array, i64(block_index()) * 8 + thread_index() / 32, largest);
}
