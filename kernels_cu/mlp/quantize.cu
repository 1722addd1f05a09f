// A dense matrix to FP8, as it is, transposed, or both. A thread holds 8 x 8 elements, so it
// transposes in registers. A warp is 4 such squares wide and 8 high, which makes every run of
// bytes whole sectors; a block takes 128 x 128 elements.
#include "mlp/amax.cuh"

enum class Scaling {
  kCurrent,  // one scale, from the largest magnitude in `given`; it is written to row_scales
  kDelayed,  // the one scale in `given`; the warps' largest magnitudes are written to row_scales
  kStrips,   // a scale for each 128 elements along a row of either form; those of one strip lie together
  kSquares,  // a scale for each 128 x 128; either form's lie as its elements do
};

// Format, Fp8, kScaling, kPowerOfTwo, kByRows and kByColumns.
#include "variant.cuh"

struct Args {
  char *matrix, *given, *by_rows, *by_columns, *row_scales, *column_scales;
  i64 rows, cols;
};

using Eight = Vector<float, 8>;
DEVICE float scale_for(float largest) { return fp8_scale<kPowerOfTwo>(largest, Fp8::kLargest); }

KERNEL(quantize, 256, 2) {
  const u32 across = (args.cols + 127) / 128, down = (args.rows + 127) / 128;
  const u32 lane = thread_index() % 32, warp = thread_index() / 32;
  const u32 tile_row = block_index() / across, tile_col = block_index() % across;
  const u32 own_row = warp / 4 * 64 + lane / 4 * 8, own_col = warp % 4 * 32 + lane % 4 * 8;
  const i64 row = i64(tile_row) * 128 + own_row, col = i64(tile_col) * 128 + own_col;
  const auto is_live = [&](int r) { return col < args.cols && row + r < args.rows; };
  wait_for_previous_kernel();

  Packet<Format, 8> square[8] = {};
  UNROLL for (int r = 0; r < 8; r++)
    if (is_live(r)) square[r] = Packet<Format, 8>::load(args.matrix + ((row + r) * args.cols + col) * sizeof(Format));
  Eight values[8];
  UNROLL for (int r = 0; r < 8; r++) {
    values[r] = square[r].unpack<float>();
    if constexpr (kScaling != Scaling::kCurrent) values[r] = finite_or_nan(values[r]);
  }
  const auto column = [&](int c) { return Eight::each([&](int r) { return values[r].at[c]; }); };
  const Eight in_rows = Eight::each([&](int r) { return largest_of(values[r]); });

  Eight row_scales, column_scales;
  if constexpr (kScaling == Scaling::kCurrent) {
    // If any element is NaN or infinite, the scale is NaN, and so is all that comes of the matrix.
    const float largest = load_float(args.given), scale = multiply_add(largest, 0.f, scale_for(largest));
    if (row == 0 && col == 0) store_float(args.row_scales, 0, scale);
    row_scales = column_scales = scale;
  } else if constexpr (kScaling == Scaling::kDelayed) {
    store_amax(args.row_scales, largest_of(in_rows));
    row_scales = column_scales = load_float(args.given);
  } else if constexpr (kScaling == Scaling::kSquares) {
    auto& warps = shared<Eight>();
    const float own = largest_in_lanes(largest_of(in_rows));
    if (lane == 0) warps.at[warp] = own;
    block_barrier();
    const float scale = scale_for(largest_of(warps));
    if (kByRows && thread_index() == 0) store_float(args.row_scales, block_index(), scale);
    if (kByColumns && thread_index() == 0) store_float(args.column_scales, i64(tile_col) * down + tile_row, scale);
    row_scales = column_scales = scale;
  } else {
    struct Parts {
      Vector<float, 4> rows[128];
      Vector<float, 2> columns[128];
    };
    auto& parts = shared<Parts>();
    UNROLL for (int i = 0; i < 8; i++) {
      const float in_row = largest_in_lanes<1, 4>(in_rows.at[i]), in_column = largest_in_lanes<4>(largest_of(column(i)));
      if (lane % 4 == 0) parts.rows[own_row + i].at[warp % 4] = in_row;
      if (lane / 4 == 0) parts.columns[own_col + i].at[warp / 4] = in_column;
    }
    block_barrier();
    UNROLL for (int i = 0; i < 8; i++) {
      row_scales.at[i] = scale_for(largest_of(parts.rows[own_row + i]));
      column_scales.at[i] = scale_for(largest_of(parts.columns[own_col + i]));
      if (kByRows && own_col == 0 && is_live(i)) store_float(args.row_scales, tile_col * args.rows + row + i, row_scales.at[i]);
      if (kByColumns && own_row == 0 && is_live(0))
        store_float(args.column_scales, tile_row * args.cols + col + i, column_scales.at[i]);
    }
  }

  UNROLL for (int r = 0; r < 8; r++)
    if (kByRows && is_live(r))
      Packet<Fp8, 8>::pack(values[r] * rough_reciprocal(row_scales.at[r])).store(args.by_rows + (row + r) * args.cols + col);
  UNROLL for (int c = 0; c < 8; c++)
    if (kByColumns && is_live(0))
      Packet<Fp8, 8>::pack(column(c) * rough_reciprocal(column_scales.at[c])).store(args.by_columns + (col + c) * args.rows + row);
}
