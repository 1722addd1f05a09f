// The columns of a row that rotates, and loads that pick their own columns: a table's entries, or each
// column's partner. A head is the kHeadCols columns of x's last axis, and its first kRotaryCols rotate.
#include "tile/fragment.cuh"

constexpr int kHalf = kRotaryCols / 2;

// Each aligned run of kRotaryRun columns lies in one head, and in one half of it. This is where a run starts.
struct HeadColumn {
  Index head;
  u32 col;

  // The run that has element i of vector k.
  template <class T> DEVICE static HeadColumn of(const T& tile, int k, int i) {
    const int run = i / kRotaryRun * kRotaryRun;
    const Index vector = Index(tile.first_col) + tile.col(k);
    if constexpr (kColDims == 1) return {0, u32(vector) + run};
    else if constexpr (kHeadCols % T::kElements == 0) return {vector / kHeadCols, u32(vector % kHeadCols) + run};
    else return {(vector + run) / kHeadCols, u32((vector + run) % kHeadCols)};
  }
  DEVICE bool rotates() const { return kRotaryCols == kHeadCols || col < kRotaryCols; }
  DEVICE bool is_first() const { return kInterleaved ? col % 2 == 0 : col < kHalf; }
  DEVICE HeadColumn partner() const { return {head, kInterleaved ? col ^ 1 : is_first() ? col + kHalf : col - kHalf}; }
  DEVICE HeadColumn entry() const {
    return {head, !kHalfTables ? col : kInterleaved ? col / 2 : is_first() ? col : col - kHalf};
  }

  // In bytes, from the row's start.
  template <class Op> DEVICE i64 offset(const Args& args) const {
    const i64* const strides = args.strides[Op::kSlot] + kRowDims;
    const i64 of_head = kColDims > 1 ? Position<kColDims - (kColDims > 1)>(head, args.col_shape).offset(strides) : 0;
    return of_head + col * (Op::kAccess == Access::kStrided ? strides[kColDims - 1] : i64(sizeof(typename Op::Format)));
  }
};

// Loads a thread's share of a row, each run from the column that `place` gives for it. With kSharing at 2,
// two neighbours take one element. Columns that do not rotate get zeros.
template <class Op, int kSharing, class T, class Bits, class Place>
DEVICE void gather(Bits (&packets)[T::kVectors], const Args& args, const T& tile, const Row& row, Place place) {
  constexpr int kSize = sizeof(typename Op::Format), kRun = kRotaryRun / kSharing;
  constexpr int kPiece = Op::kAccess != Access::kAligned ? kSize : kRun * kSize < 16 ? kRun * kSize : 16;
  constexpr int kPieceWords = (kPiece + 3) / 4;
  char* const start = opaque(row.address<Op>(args));
  UNROLL for (int k = 0; k < T::kVectors; k++) {
    u32 words[Bits::kBytes / kPiece * kPieceWords] = {};
    UNROLL for (int piece = 0; Op::kPresent && piece < Bits::kBytes / kPiece; piece++) {
      const int at = piece * kPiece / kSize;
      const HeadColumn own = HeadColumn::of(tile, k, at * kSharing);
      const char* const address = start + place(own).template offset<Op>(args) + HeadColumn{0, u32(at % kRun)}.offset<Op>(args);
      if (row.live && tile.holds(k, at * kSharing) && own.rotates()) load_global<kPiece>(words + piece * kPieceWords, address);
    }
    packets[k] = Bits::each([&](int w) {
      if constexpr (kPiece == 2) return words[2 * w] | words[2 * w + 1] << 16;
      else return words[w];
    });
  }
}

template <class Op, class T>
DEVICE void load_partners(Fragment<Op, T>& fragment, const Args& args, const T& tile, const Row& row) {
  gather<Op, 1>(fragment.packets, args, tile, row, [](HeadColumn own) { return own.partner(); });
}

template <class Op, class T> struct Table {
  static constexpr int kSharing = kHalfTables && T::kPartner == Partner::kInVector ? 2 : 1;

  Packet<typename Op::Format, T::kElements / kSharing> packets[T::kVectors];

  template <bool kOfPartners> DEVICE void load(const Args& args, const T& tile, const Row& row) {
    gather<Op, kSharing>(packets, args, tile, row, [](HeadColumn own) { return (kOfPartners ? own.partner() : own).entry(); });
  }
  DEVICE auto values(int k) const {
    const auto entries = packets[k].template unpack<Acc>();
    return T::Values::each([&](int i) { return entries.at[i / kSharing]; });
  }
};
