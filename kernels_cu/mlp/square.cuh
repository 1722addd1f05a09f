// A thread holds 8 x 8 elements of a matrix, so it transposes in registers. A warp is 4 such squares
// wide and 8 high, which makes every run of bytes whole sectors; a block takes 128 x 128 elements.
#include "device/formats.cuh"

using Eight = Vector<float, 8>;

struct Square {
  u32 lane, warp, tile_row, tile_col;
  u32 own_row, own_col;  // within the tile
  i64 rows, cols, row, col;

  DEVICE Square(i64 rows, i64 cols) : lane(thread_index() % 32), warp(thread_index() / 32), rows(rows), cols(cols) {
    const u32 across = (cols + 127) / 128;
    tile_row = block_index() / across;
    tile_col = block_index() % across;
    own_row = warp / 4 * 64 + lane / 4 * 8;
    own_col = warp % 4 * 32 + lane % 4 * 8;
    row = i64(tile_row) * 128 + own_row;
    col = i64(tile_col) * 128 + own_col;
  }
  DEVICE bool is_live(int r) const { return col < cols && row + r < rows; }
};
