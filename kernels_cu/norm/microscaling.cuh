// y in FP8, with an E8M0 scale for each block. No vector waits for another, so none is held in registers.
#include "device/e8m0.cuh"
#include "norm/element.cuh"

template <class T> class Microscaler {
 public:
  DEVICE Microscaler(const Args& args, const T& tile, const Row& row) : args(args), tile(tile), row(row) {}

  template <class YAt> DEVICE void store(YAt y_at) const {
    // Worked out for each vector, a tiled scale's address would take a fifth of all the kernel's instructions.
    char* const first = opaque(address_of(0));
    UNROLL for (int k = 0; k < T::kVectors; k++) {
      const auto unrounded = y_at(k), y = round_to<OutFormat>(unrounded);
      ::store<Normalized>(args, tile, row, k, unrounded);
      const u32 scale = e8m0_for<1, kBlockLanes>(y, kFp8Largest);
      if (writes_scale(k)) store_e8m0(address_from(first, k), scale);
      ::store<Y>(args, tile, row, k, y * convert<Acc>(e8m0_inverse(scale)));
    }
    if constexpr (kTiles) pad_tiles();
  }

 private:
  static constexpr bool kTiles = kScaleFormat == ScaleFormat::kE8M0Tiled;
  static constexpr int kBlock = kScaleBlock ? kScaleBlock : T::kElements, kBlockLanes = kBlock / T::kElements;

  static constexpr int kBlocksOfWarp = T::kLanes / kBlockLanes;  // in one vector of each of its lanes

  DEVICE char* address_of(int k) const { return kTiles ? in_tiles(number(), block_of(k)) : in_row(block_of(k)); }
  // The same, given that of the first vector's scale.
  DEVICE char* address_from(char* first, int k) const {
    if constexpr (!kTiles) return first + k * kBlocksOfWarp * args.strides[ScaleOut::kSlot][kRowDims];
    else return kBlocksOfWarp % 4 == 0 ? first + step_in_tiles(k * kBlocksOfWarp) : address_of(k);
  }
  DEVICE bool writes_scale(int k) const { return row.live && tile.lane % kBlockLanes == 0 && tile.holds(k); }
  DEVICE u32 block_of(int k) const { return u32(tile.first_col + tile.col(k)) / kBlock; }
  DEVICE u32 blocks() const { return u32(args.cols / kBlock); }
  DEVICE char* in_row(u32 block) const {
    return row.address<ScaleOut>(args) + block * args.strides[ScaleOut::kSlot][kRowDims];
  }

  // The row's. Tiled scales have strides that count rows.
  DEVICE i64 number() const { return row.position.offset(args.strides[ScaleOut::kSlot]); }
  DEVICE char* in_tiles(i64 at, u32 block) const {
    return args.addresses[ScaleOut::kSlot] + place_in_tiles(at, block, blocks());
  }

  // With zeros. The last block's thread writes those beside it, and the first rows' threads those below the last row.
  DEVICE void pad_tiles() const {
    const i64 own = number(), padded_rows = (args.rows + 127) / 128 * 128;
    if (blocks() % 4 == 0 && own + args.rows >= padded_rows) return;
    NO_UNROLL for (int k = 0; k < T::kVectors; k++) {
      if (!writes_scale(k)) continue;
      const u32 first = block_of(k), end = first + 1 == blocks() ? (blocks() + 3) / 4 * 4 : first + 1;
      NO_UNROLL for (i64 at = own; at < padded_rows; at += args.rows)
        NO_UNROLL for (u32 block = at == own ? first + 1 : first; block < end; block++) store_e8m0(in_tiles(at, block), 0);
    }
  }

  const Args& args;
  const T& tile;
  const Row& row;
};
