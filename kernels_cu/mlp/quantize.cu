// A dense matrix to FP8, as it is, transposed, or both.
#include "device/e8m0.cuh"
#include "mlp/amax.cuh"
#include "mlp/square.cuh"

enum class Scaling {
  kCurrent,  // one scale, from the largest of the magnitudes in `given`; it is written to row_scales
  kDelayed,  // the one scale in `given`; the warps' largest magnitudes are written to row_scales
  kStrips,   // a scale for each 128 elements along a row of either form; those of one strip lie together
  kSquares,  // a scale for each 128 x 128; either form's lie as its elements do
  kMx,       // an E8M0 scale for each 32 elements along a row of either form, in the GEMM's tiles
};

// Format, Fp8, kScaling, kPowerOfTwo, kByRows and kByColumns.
#include "variant.cuh"

struct Args {
  char *matrix, *given, *by_rows, *by_columns, *row_scales, *column_scales;
  i64 rows, cols, given_count;
};

DEVICE float scale_for(float largest) { return fp8_scale<kPowerOfTwo>(largest, Fp8::kLargest); }
// An E8M0 scale is held as the bits of a float.
DEVICE float inverse_of(float scale) {
  return kScaling == Scaling::kMx ? e8m0_inverse(bits_of(scale)) : rough_reciprocal(scale);
}

KERNEL(quantize, 256, 2) {
  const Square at(args.rows, args.cols);
  wait_for_previous_kernel();

  Packet<Format, 8> square[8] = {};
  UNROLL for (int r = 0; r < 8; r++)
    if (at.is_live(r))
      square[r] = Packet<Format, 8>::load(args.matrix + ((at.row + r) * args.cols + at.col) * sizeof(Format));
  Eight values[8];
  UNROLL for (int r = 0; r < 8; r++) {
    values[r] = square[r].unpack<float>();
    if constexpr (kScaling != Scaling::kCurrent && kScaling != Scaling::kMx) values[r] = finite_or_nan(values[r]);
  }
  const auto column = [&](int c) { return Eight::each([&](int r) { return values[r].at[c]; }); };
  const Eight in_rows = Eight::each([&](int r) { return largest_of(values[r]); });

  Eight row_scales, column_scales;
  if constexpr (kScaling == Scaling::kCurrent) {
    // If any element is NaN or infinite, the scale is NaN, and so is all that comes of the matrix.
    const float own = thread_index() < args.given_count ? load_float(args.given + 4 * thread_index()) : 0;
    const float largest = largest_or_nan_in_block(own), scale = multiply_add(largest, 0.f, scale_for(largest));
    if (at.row == 0 && at.col == 0) store_float(args.row_scales, 0, scale);
    row_scales = column_scales = scale;
  } else if constexpr (kScaling == Scaling::kDelayed) {
    store_amax(args.row_scales, largest_of(in_rows));
    row_scales = column_scales = load_float(args.given);
  } else if constexpr (kScaling == Scaling::kSquares) {
    auto& warps = shared<Eight>();
    const float own = largest_in_lanes(largest_of(in_rows));
    if (at.lane == 0) warps.at[at.warp] = own;
    block_barrier();
    const float scale = scale_for(largest_of(warps));
    if (kByRows && thread_index() == 0) store_float(args.row_scales, block_index(), scale);
    const i64 down = (args.rows + 127) / 128;
    if (kByColumns && thread_index() == 0) store_float(args.column_scales, at.tile_col * down + at.tile_row, scale);
    row_scales = column_scales = scale;
  } else if constexpr (kScaling == Scaling::kMx) {
    // A block has one whole tile of either form's scales. What lies past the matrix is zero, and so pads it.
    UNROLL for (int i = 0; i < 8; i++) {
      const u32 of_row = e8m0_for<1, 4>(values[i], Fp8::kLargest), of_column = e8m0_for<4, 16>(column(i), Fp8::kLargest);
      if (kByRows && at.own_col % 32 == 0)
        store_e8m0(args.row_scales + place_in_tiles(at.row + i, at.col / 32, (args.cols + 31) / 32), of_row);
      if (kByColumns && at.own_row % 32 == 0)
        store_e8m0(args.column_scales + place_in_tiles(at.col + i, at.row / 32, (args.rows + 31) / 32), of_column);
      row_scales.at[i] = float_from(of_row);
      column_scales.at[i] = float_from(of_column);
    }
  } else {
    struct Parts {
      Vector<float, 4> rows[128];
      Vector<float, 2> columns[128];
    };
    auto& parts = shared<Parts>();
    UNROLL for (int i = 0; i < 8; i++) {
      const float in_row = largest_in_lanes<1, 4>(in_rows.at[i]), in_column = largest_in_lanes<4>(largest_of(column(i)));
      if (at.lane % 4 == 0) parts.rows[at.own_row + i].at[at.warp % 4] = in_row;
      if (at.lane / 4 == 0) parts.columns[at.own_col + i].at[at.warp / 4] = in_column;
    }
    block_barrier();
    UNROLL for (int i = 0; i < 8; i++) {
      row_scales.at[i] = scale_for(largest_of(parts.rows[at.own_row + i]));
      column_scales.at[i] = scale_for(largest_of(parts.columns[at.own_col + i]));
      if (kByRows && at.own_col == 0 && at.is_live(i))
        store_float(args.row_scales, at.tile_col * args.rows + at.row + i, row_scales.at[i]);
      if (kByColumns && at.own_row == 0 && at.is_live(0))
        store_float(args.column_scales, at.tile_row * args.cols + at.col + i, column_scales.at[i]);
    }
  }

  UNROLL for (int r = 0; r < 8; r++)
    if (kByRows && at.is_live(r))
      Packet<Fp8, 8>::pack(values[r] * inverse_of(row_scales.at[r])).store(args.by_rows + (at.row + r) * args.cols + at.col);
  UNROLL for (int c = 0; c < 8; c++)
    if (kByColumns && at.is_live(0))
      Packet<Fp8, 8>::pack(column(c) * inverse_of(column_scales.at[c])).store(args.by_columns + (at.col + c) * args.rows + at.row);
}
