// A dense matrix to FP8 with one scale, as it is, transposed, or both. A thread holds 8 x 8 elements,
// so it transposes in registers. A warp is 4 such squares wide and 8 high, which makes every run
// of bytes whole sectors; a block takes 128 x 128 elements.
#include "device/formats.cuh"

// Format, Fp8, kByRows and kByColumns.
#include "variant.cuh"

struct Args {
  char *matrix, *largest, *by_rows, *by_columns, *scale;
  i64 rows, cols;
};

KERNEL(quantize, 256, 2) {
  using Eight = Vector<float, 8>;
  const u32 across = (args.cols + 127) / 128, lane = thread_index() % 32, warp = thread_index() / 32;
  const i64 row = i64(block_index() / across) * 128 + warp / 4 * 64 + lane / 4 * 8;
  const i64 col = i64(block_index() % across) * 128 + warp % 4 * 32 + lane % 4 * 8;
  wait_for_previous_kernel();
  if (col >= args.cols) return;

  Packet<Format, 8> square[8] = {};
  UNROLL for (int r = 0; r < 8; r++)
    if (row + r < args.rows)
      square[r] = Packet<Format, 8>::load(args.matrix + ((row + r) * args.cols + col) * sizeof(Format));
  const float largest = Packet<float, 1>::load(args.largest).unpack<float>().at[0];
  // If any element is NaN or infinite, the scale is NaN, and so is all that comes of the matrix.
  const float scale = multiply_add(largest, 0.f, fp8_scale(largest, Fp8::kLargest));
  if (row == 0 && col == 0) Packet<float, 1>::pack(Vector<float, 1>(scale)).store(args.scale);

  Eight scaled[8];
  UNROLL for (int r = 0; r < 8; r++) {
    scaled[r] = square[r].unpack<float>() * rough_reciprocal(scale);
    if (kByRows && row + r < args.rows)
      Packet<Fp8, 8>::pack(scaled[r]).store(args.by_rows + (row + r) * args.cols + col);
  }
  if (kByColumns && row < args.rows)
    UNROLL for (int c = 0; c < 8; c++) {
      const Eight column = Eight::each([&](int r) { return scaled[r].at[c]; });
      Packet<Fp8, 8>::pack(column).store(args.by_columns + (col + c) * args.rows + row);
    }
}
