// A thread's share of one row of one operand, and how it moves between memory and registers.
// Columns past the row's end, and rows that are not live, load as zeros and are never stored.
#include "tile.cuh"

// Moves `words` down by `bytes`, which is less than kPieceBytes and a multiple of kStep. It takes
// selects, since indexing registers at run time would put them in local memory.
template <int kPieceBytes, int kStep, int kWords> DEVICE void shift_down(u32 (&words)[kWords], int bytes) {
  UNROLL for (int by = kPieceBytes / 8; by > 0 && by * 4 >= kStep; by /= 2)
    UNROLL for (int w = 0; w + by < kWords; w++) words[w] = bytes & by * 4 ? words[w + by] : words[w];
  if constexpr (kStep < 4)
    UNROLL for (int w = 0; w + 1 < kWords; w++) words[w] = funnel_shift(words[w], words[w + 1], bytes * 8);
}

template <class Op, class T> struct Fragment {
  using Bits = Packet<typename Op::Format, T::kElements>;
  static constexpr int kSize = sizeof(typename Op::Format), kPiece = Bits::kPieceBytes;

  Bits packets[T::kVectors];

  template <class To = Acc> DEVICE auto values(int k) const { return packets[k].template unpack<To>(); }

  // Makes later calls of values() unpack again: the packets take half the registers of their values.
  DEVICE void stay_packed(const Args& args) {
    if constexpr (kStayPacked && Op::kPresent && kSize < sizeof(Acc))
      UNROLL for (int k = 0; k < T::kVectors; k++)
        UNROLL for (int w = 0; w < Bits::kWords; w++) packets[k].words[w] ^= u32(args.zero);
  }

  DEVICE void load(const Args& args, const T& tile, const Row& row) {
    char* const start = row.address<Op>(args);
    UNROLL for (int k = 0; k < T::kVectors; k++) packets[k] = Bits{};
    if constexpr (Op::kAccess == Access::kAligned) {
      UNROLL for (int k = 0; k < T::kVectors; k++)
        UNROLL for (int b = 0; b < Bits::kBytes; b += kPiece)
          if (row.live && tile.holds(k, b / kSize))
            load_global<kPiece>(packets[k].words + b / 4, adjacent(tile, start, k) + b);
      zero_overhang(tile);
    } else if constexpr (Op::kAccess == Access::kShifted) {
      load_shifted(tile, start, row.live);
      zero_overhang(tile);
    } else if constexpr (Op::kAccess == Access::kStrided) {
      load_strided(args, tile, start, row.live);
    }
  }

  DEVICE static void prefetch(const Args& args, const T& tile, const Row& row) {
    if constexpr (Op::kAccess == Access::kAligned || Op::kAccess == Access::kShifted)
      UNROLL for (int k = 0; k < T::kVectors; k++)
        if (row.live && tile.holds(k)) prefetch_to_l2(adjacent(tile, row.address<Op>(args), k));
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
    } else if constexpr (Op::kAccess == Access::kShifted) {
      store_shifted(tile, adjacent(tile, start, k), live, k, packet);
    } else if constexpr (Op::kAccess == Access::kStrided) {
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
    const i64 col = tile.first_col + tile.col(k);
    char* address = start + col * strides[0];
    UNROLL for (int i = 0; i < T::kElements; i++) {
      if constexpr (kColDims > 1) address = start + Position<kColDims>(col + i, args.col_shape).offset(strides);
      use(i, address);
      address = opaque(address + strides[0]);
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
    UNROLL for (int k = 0; k < T::kVectors; k++)
      UNROLL for (int b = 0; b <= Bits::kBytes; b += 8)
        if (live && tile.holds(k) && (b == 0 || shift > b - (tile.cols - tile.col(k)) * kSize))
          load_global<8>(words[k] + b / 4, pieces + k * T::kLanes * Bits::kBytes + b);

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

  // A packet's head is what comes before its first aligned address. A lane writes the rest of its
  // packet with the next lane's head as aligned pieces; what that leaves out goes element by element.
  DEVICE static void store_shifted(const T& tile, char* address, bool live, int k, const Bits& packet) {
    const int head = -reinterpret_cast<u64>(address) % kPiece;
    const int bytes_left = live ? (tile.cols - tile.col(k)) * kSize : 0;
    u32 words[Bits::kWords + Bits::kPieceWords];
    UNROLL for (int w = 0; w < Bits::kWords; w++) words[w] = packet.words[w];
    UNROLL for (int w = 0; w < Bits::kPieceWords; w++) words[Bits::kWords + w] = from_next_lane(packet.words[w]);
    shift_down<kPiece, kSize>(words, head);

    const bool rest_is_written = head + Bits::kBytes <= bytes_left && (head == 0 || tile.lane + 1 < T::kLanes);
    const bool head_is_written = head <= bytes_left && tile.lane > 0;
    if (rest_is_written)
      UNROLL for (int b = 0; b < Bits::kBytes; b += kPiece) store_global<kPiece>(address + head + b, words + b / 4);
    const u32 in_head = (1u << u32(head) / kSize) - 1;
    u32 unwritten = 0;
    UNROLL for (int i = 0; i < T::kElements; i++) unwritten |= u32(live && tile.holds(k, i)) << i;
    unwritten &= (head_is_written ? 0 : in_head) | (rest_is_written ? 0 : ~in_head);
    if (unwritten)
      UNROLL for (int i = 0; i < T::kElements; i++)
        if (unwritten >> i & 1) store_element(address + i * kSize, packet, i);
  }
};

// Rounds `values` to the operand's format and stores them as vector k of the row.
template <class Op, class T, class V>
DEVICE void store(const Args& args, const T& tile, const Row& row, int k, const V& values) {
  using F = Fragment<Op, T>;
  if constexpr (Op::kPresent) F::store(args, tile, row.address<Op>(args), row.live, k, F::Bits::pack(values));
}
