// A thread's share of one row of one operand, and how it moves between memory and registers.
// Columns past the row's end, and rows that are not live, load as zeros and are never stored.
#include "tile/shifted_store.cuh"

template <class Op, class T> struct Fragment {
  using Bits = Packet<typename Op::Format, T::kElements>;
  static constexpr int kSize = sizeof(typename Op::Format), kPiece = Bits::kPieceBytes;
  static constexpr bool kPerGroup = Op::kPerGroup;

  Bits packets[T::kVectors];

  template <class To = Acc> DEVICE auto values(int k) const { return packets[k].template unpack<To>(); }

  // Makes later calls of values() unpack again: the packets take half the registers of their values.
  DEVICE void stay_packed(const Args& args) {
    if constexpr (kStayPacked && Op::kPresent && kSize < sizeof(Acc))
      UNROLL for (int k = 0; k < T::kVectors; k++)
        UNROLL for (int w = 0; w < Bits::kWords; w++) packets[k].words[w] ^= u32(args.zero);
  }

  DEVICE void load(const Args& args, const T& tile, const Row& row) { load(args, tile, row.address<Op>(args), row.live); }

  // `start` is the address of the row's first column.
  DEVICE void load(const Args& args, const T& tile, char* start, bool live) {
    UNROLL for (int k = 0; k < T::kVectors; k++) packets[k] = Bits{};
    if constexpr (Op::kAccess == Access::kAligned) {
      UNROLL for (int k = 0; k < T::kVectors; k++)
        UNROLL for (int b = 0; b < Bits::kBytes; b += kPiece)
          if (live && tile.holds(k, b / kSize))
            load_global<kPiece, kLastUse && Op::kStreamed>(packets[k].words + b / 4, adjacent(tile, start, k) + b);
      zero_overhang(tile);
    } else if constexpr (Op::kAccess == Access::kShifted) {
      load_shifted(tile, start, live);
      zero_overhang(tile);
    } else if constexpr (Op::kAccess == Access::kStrided) {
      load_strided(args, tile, start, live);
    }
  }

  DEVICE static void prefetch_adjacent(const T& tile, char* start, bool live) {
    if constexpr (Op::kAccess == Access::kAligned || Op::kAccess == Access::kShifted)
      UNROLL for (int k = 0; k < T::kVectors; k++)
        if (live && tile.holds(k)) prefetch_to_l2(adjacent(tile, start, k));
  }

  DEVICE static void prefetch(const Args& args, const T& tile, const Row& row) {
    prefetch_adjacent(tile, row.address<Op>(args), row.live);
    // Where a warp's lanes are neighbouring rows, each half of it covers one sector of a column.
    if constexpr (Op::kAccess == Access::kStrided && T::kLanes == 1 && kColDims == 1)
      UNROLL for (int first = 0; first < T::kWarpSpan; first += 16) {
        const int col = tile.col(0) + (first + thread_index() % 16) % T::kWarpSpan;
        if (row.live && col < tile.cols)
          prefetch_to_l2(row.address<Op>(args) + (tile.first_col + col) * args.strides[Op::kSlot][kRowDims]);
      }
  }

  // Every lane of the warp must call this. `start` is the address of the row's first column.
  DEVICE static void store(const Args& args, const T& tile, char* start, bool live, int k, const Bits& packet) {
    if constexpr (Op::kAccess == Access::kAligned) {
      if (live && tile.holds(k)) packet.store(adjacent(tile, start, k));
    } else if constexpr (Op::kPresent) {
      if constexpr (Op::kAccess == Access::kShifted && kStoresThroughShared<Op, T>)
        if (!T::is_remnant(k)) return store_shifted<Op>(args, tile, start, live, k, packet);
      for_each_address(args, tile, start, k, [&](int i, char* address) {
        if (live && tile.holds(k, i)) store_element(address, packet, i);
      });
    }
  }

 private:
  DEVICE static char* adjacent(const T& tile, char* start, int k) {
    return opaque(start + (tile.first_col + tile.col(0)) * kSize) + k * T::kLanes * Bits::kBytes;
  }

  template <class F> DEVICE static void for_each_address(const Args& args, const T& tile, char* start, int k, F use) {
    const i64* const strides = args.strides[Op::kSlot] + kRowDims;
    constexpr bool kAdjacent = Op::kAccess != Access::kStrided;
    const i64 col = tile.first_col + tile.col(k), step = kAdjacent ? kSize : strides[0];
    char* address = start + col * step;
    UNROLL for (int i = 0; i < T::kElements; i++) {
      if constexpr (kColDims > 1 && !kAdjacent) address = start + Position<kColDims>(col + i, args.col_shape).offset(strides);
      use(i, address);
      address = opaque(address + step);
    }
  }

  DEVICE void load_strided(const Args& args, const T& tile, char* start, bool live) {
    constexpr int kWordsEach = (kSize + 3) / 4;
    u32 words[T::kVectors][T::kElements * kWordsEach] = {};
    UNROLL for (int k = 0; k < T::kVectors; k++)
      for_each_address(args, tile, start, k, [&](int i, char* address) {
        if (live && tile.holds(k, i)) load_global<kSize>(words[k] + i * kWordsEach, address);
      });
    UNROLL for (int k = 0; k < T::kVectors; k++)
      UNROLL for (int w = 0; w < Bits::kWords; w++) {
        if constexpr (kSize == 2) packets[k].words[w] = words[k][2 * w] | words[k][2 * w + 1] << 16;
        else packets[k].words[w] = words[k][w];
      }
  }

  // Reads the aligned 8-byte pieces that cover each packet; wider ones cost more to realign than
  // they save. A piece is read only if it holds a byte of the row, so it cannot lie in another page.
  DEVICE void load_shifted(const T& tile, char* start, bool live) {
    const u64 first = reinterpret_cast<u64>(adjacent(tile, start, 0));
    const int shift = first % 8;
    const char* const pieces = opaque(reinterpret_cast<char*>(first - first % 8));
    u32 words[T::kVectors][Bits::kWords + 2] = {};
    UNROLL for (int k = 0; k < T::kVectors; k++) {
      const int bytes_left = live && tile.holds(k) ? (tile.cols - tile.col(k)) * kSize + shift : 0;
      UNROLL for (int b = 0; b <= Bits::kBytes; b += 8)
        if (b < bytes_left) load_global<8>(words[k] + b / 4, pieces + k * T::kLanes * Bits::kBytes + b);
    }

    const auto take_from = [&](int word) {
      keep_branch();
      UNROLL for (int k = 0; k < T::kVectors; k++)
        UNROLL for (int w = 0; w < Bits::kWords; w++)
          packets[k].words[w] = funnel_shift(words[k][word + w], words[k][word + w + 1], kSize < 4 ? shift * 8 : 0);
    };
    if (shift & 4) take_from(1);
    else take_from(0);
  }

  DEVICE void zero_overhang(const T& tile) {
    UNROLL for (int k = 0; k < T::kVectors; k++)
      UNROLL for (int w = 0; w < Bits::kWords; w++) {
        const int first = w * 4 / kSize, last = (w * 4 + 3) / kSize;
        if (T::may_overhang(k, last) && !tile.holds(k, last)) packets[k].words[w] &= tile.holds(k, first) ? 0xffff : 0;
      }
  }

  DEVICE static void store_element(char* address, const Bits& packet, int i) {
    const u32 low = packet.words[i * kSize / 4] >> i * kSize % 4 * 8;
    store_global<kSize>(address, kSize < 4 ? &low : packet.words + i * kSize / 4);
  }
};

// Rounds `values` to the operand's format and stores them as vector k of the row.
template <class Op, class T, class V>
DEVICE void store(const Args& args, const T& tile, const Row& row, int k, const V& values) {
  using F = Fragment<Op, T>;
  if constexpr (Op::kPresent) F::store(args, tile, row.address<Op>(args), row.live, k, F::Bits::pack(values));
}
