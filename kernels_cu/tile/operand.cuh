// What a launch is given: the compile-time variant, the run-time arguments, and where a row lies.
#include "device/formats.cuh"

// How the columns of an operand lie in memory.
enum class Access {
  kAbsent,
  kAligned,  // adjacent, from an aligned address; a parameter or a padded row may end within a packet
  kShifted,  // adjacent, at any element's address and of any width
  kStrided,  // anywhere
};

// A streamed operand has x's shape. A grouped one is a parameter, or its gradient, with a row for each group.
template <int kSlotIndex, class F, Access kHow, bool kIsStreamed = false, bool kIsGrouped = false> struct Operand {
  using Format = F;
  static constexpr int kSlot = kSlotIndex;
  static constexpr Access kAccess = kHow;
  static constexpr bool kPresent = kHow != Access::kAbsent, kStreamed = kIsStreamed, kPerGroup = kIsGrouped;
};
using Absent = Operand<0, float32, Access::kAbsent>;

enum class Activation { kNone, kSilu, kSigmoid, kRelu };
enum class ScaleFormat { kFloat32, kE8M0, kE8M0Tiled };
// What the staged path's sums along a row are for. Only rows far from zero take the refined mean and rstd.
enum class Stage { kNone, kMean, kRstd, kMoments, kRefinedMean, kRefinedRstd, kScale, kGradient, kParameters };
// Where a thread finds the columns that its own rotate with. See norm/rotation.cuh.
enum class Partner { kNone, kInVector, kInThread, kInWarp, kInMemory };

template <int kElements, int kVectors, int kLanes, int kWarps, int kTeams, int kCluster, int kCols,
          Partner kPartner = Partner::kNone>
struct Tile;

// Written for each launch by cupy_rmsnorm/_plan/source.py: Acc, an Operand type for each name in the
// operand table, the options and the tiles. Index numbers rows and columns, and is 32 bits wide when
// they allow; byte offsets always have 64.
#include "variant.cuh"

// Mirrored by _arguments in cupy_rmsnorm/_plan/variant.py.
struct Args {
  char* addresses[kSlots];
  i64 rows;     // in each group
  i64 walkers;  // blocks, or clusters, that share the rows of one group and span; or with kOwnsGroups, the groups
  i64 cols;
  i64 groups;   // sets of rows that have parameters of their own; 1 in forward
  i64 spans;    // stretches of a row that go to different blocks; 1 on the fused path
  i64 zero;     // a zero that the compiler cannot see through
  i64 row_shape[kRowDims], col_shape[kColDims];  // the first size of either is not used
  i64 strides[kSlots][kRowDims + kColDims];  // in bytes
  // An L2 norm divides its sum of squares by 1, and any other by cols. xhat_limit is the root of that divisor.
  Acc eps, weight_offset, inverse_cols, xhat_limit;
};

// A position in an array of the given shape, last index fastest.
template <int kDims> struct Position {
  Index index[kDims];

  DEVICE Position(Index linear, const i64* shape) {
    UNROLL for (int d = kDims - 1; d > 0; d--) {
      const Index outer = linear / Index(shape[d]);
      index[d] = linear - outer * Index(shape[d]);
      linear = outer;
    }
    index[0] = linear;
  }
  DEVICE i64 offset(const i64* strides) const {
    i64 bytes = 0;
    UNROLL for (int d = 0; d < kDims; d++) bytes += i64(index[d]) * strides[d];
    return bytes;
  }
};

// A row past the end is not live. Its threads still shuffle and meet barriers, on zeros.
struct Row {
  bool live;
  Position<kRowDims> position;

  DEVICE Row(const Args& args, Index row, Index group = 0)
      : live(row < Index(args.rows) && (!kOwnsGroups || group < Index(args.groups))),
        position(kGrouped ? row * Index(args.groups) + group : row, args.row_shape) {}

  // The same row, where the grid leaves no block of one row without one. It saves the tests.
  template <class T> DEVICE Row within_grid() const {
    Row row = *this;
    row.live |= T::kRows == 1;
    return row;
  }

  template <class Op> DEVICE char* address(const Args& args) const {
    return args.addresses[Op::kSlot] + position.offset(args.strides[Op::kSlot]);
  }

  // For operands with a few values a row, such as rstd.
  template <class Op> DEVICE auto read(const Args& args, i64 col = 0) const {
    using Bits = Packet<typename Op::Format, 1>;
    const Bits bits = Op::kPresent && live ? Bits::load(element<Op>(args, col)) : Bits{};
    return bits.template unpack<typename Op::Format>().at[0];
  }
  template <class Op, class T> DEVICE void write(const Args& args, T value, i64 col = 0) const {
    if (Op::kPresent && live) Packet<typename Op::Format, 1>::pack(Vector<T, 1>(value)).store(element<Op>(args, col));
  }

 private:
  template <class Op> DEVICE char* element(const Args& args, i64 col) const {
    return address<Op>(args) + col * args.strides[Op::kSlot][kRowDims];
  }
};

// The part of the work that a block takes.
struct Share {
  u32 walker, group, span;

  // Whole rows.
  DEVICE static Share of_rows(const Args& args, u32 block) {
    if constexpr (!kGrouped || kOwnsGroups) return {block, 0, 0};
    else return {block / u32(args.groups), block % u32(args.groups), 0};
  }
  // Whole columns.
  DEVICE static Share of_strip(const Args& args, u32 block) {
    const Share share = of_rows(args, block);
    return {0, share.group, share.walker};
  }
  // Neighbouring blocks take the same span, so its parameters come from L2.
  DEVICE static Share of_span(const Args& args, u32 block) {
    const Share share = of_rows(args, block);
    return {share.walker % u32(args.walkers), share.group, share.walker / u32(args.walkers)};
  }
};
