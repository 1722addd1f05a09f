// MXFP8's scale: one byte, a power of two with bias 127. PTX converts to it only on Blackwell, so this uses integers.
#include "device/formats.cuh"

// They order as the magnitudes do, with NaN above infinity.
DEVICE u32 magnitude_bits(float value) { return bits_of(value) & 0x7fffffff; }

// The least scale that brings the largest of the values within `limit`. It is 254 for an infinity and 255 for NaN.
// As a float, so that the largest of several threads' can be found like any other.
template <class T, int N> DEVICE float e8m0_for(const Vector<T, N>& values, float limit) {
  u32 largest = 0;
  UNROLL for (int i = 0; i < N; i++) {
    const u32 bits = magnitude_bits(convert<float>(values.at[i]));
    largest = bits > largest ? bits : largest;
  }
  // Either limit is 1.75 times a power of two, so the exponent is carried up from above 1.75.
  const int byte = int((largest + 0x1fffff) >> 23) - int(bits_of(limit) >> 23) + 127;
  return largest > 0x7f800000 ? 255 : largest == 0x7f800000 ? 254 : byte < 0 ? 0 : byte;
}

// What the values are multiplied by. As in Transformer Engine, those of the least scale stay as they are, and vanish.
DEVICE float e8m0_inverse(float scale) {
  const u32 byte = u32(scale);
  return float_from(byte == 0 ? 0x3f800000 : byte == 255 ? 0x7fffffff : byte == 254 ? 0x400000 : (254 - byte) << 23);
}

// Where a block-scaled GEMM finds the scale of a row's n-th block: in tiles of 128 rows and 4 blocks.
DEVICE i64 place_in_tiles(i64 row, u32 block, u32 blocks_of_row) {
  const i64 tile = (row >> 7) * ((blocks_of_row + 3) / 4) + block / 4;
  return tile * 512 + (u32(row) % 32 * 16 + u32(row) % 128 / 32 * 4 + block % 4);
}

DEVICE void store_e8m0(char* address, float scale) { Packet<uint8, 1>::pack(Vector<float, 1>(scale)).store(address); }
