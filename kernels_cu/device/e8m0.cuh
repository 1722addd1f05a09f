// MXFP8's scale: one byte, a power of two with bias 127. PTX converts to it only on Blackwell, so this uses integers.
#include "device/formats.cuh"

// The least scale that brings a block within `limit`. It is 254 for an infinity and 255 for NaN. The block's values
// are those of the lanes whose numbers differ in the bits from kFirst up to kEnd. Every lane must call it.
template <int kFirst, int kEnd, class T, int N> DEVICE u32 e8m0_for(const Vector<T, N>& values, float limit) {
  float largest = magnitude(convert<float>(values.at[0]));
  UNROLL for (int i = 1; i < N; i++) largest = larger_or_nan(largest, magnitude(convert<float>(values.at[i])));
  UNROLL for (int mask = kFirst; mask < kEnd; mask *= 2) largest = larger_or_nan(largest, shuffle_xor(largest, mask));
  // Either limit is 1.75 times a power of two, so the exponent is carried up from above 1.75.
  const u32 bits = bits_of(largest) & 0x7fffffff;
  const int byte = int((bits + 0x1fffff) >> 23) - int(bits_of(limit) >> 23) + 127;
  return bits > 0x7f800000 ? 255 : bits == 0x7f800000 ? 254 : byte < 0 ? 0 : byte;
}

// What the values are multiplied by.
DEVICE float e8m0_inverse(u32 byte) {
  return float_from(byte == 255 ? 0x7fffffff : byte == 254 ? 0x400000 : (254 - byte) << 23);
}

// Where a block-scaled GEMM finds the scale of a row's n-th block: in tiles of 128 rows and 4 blocks.
DEVICE i64 place_in_tiles(i64 row, u32 block, u32 blocks_of_row) {
  const i64 tile = (row >> 7) * ((blocks_of_row + 3) / 4) + block / 4;
  return tile * 512 + (u32(row) % 32 * 16 + u32(row) % 128 / 32 * 4 + block % 4);
}
// From there to the scale of the block that is `blocks` further on, which must be a multiple of 4.
DEVICE constexpr int step_in_tiles(int blocks) { return blocks / 4 * 512; }

DEVICE void store_e8m0(char* address, u32 byte) { store_global<1>(address, &byte); }
