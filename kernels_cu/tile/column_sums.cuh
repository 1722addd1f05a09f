// Sums down the rows: each thread adds up its own rows, then the block adds up its threads, always
// in the same order.
#include "tile/fragment.cuh"
#include "tile/reduce.cuh"

template <class T> struct alignas(16) TeamSums {
  typename T::Values of_teams[T::kTeams][T::kWarps * T::kLanes];
};

// Op is a parameter's gradient, with a row for each group, or partial sums, with one for each walker too.
template <class Op, class T> class ColumnSums {
 public:
  using Values = typename T::Values;
  static constexpr bool kPresent = Op::kPresent, kPerGroup = Op::kPerGroup;

  DEVICE ColumnSums() { UNROLL for (int k = 0; k < T::kVectors; k++) sums[k] = Values(0); }

  DEVICE void add(int k, const Values& a) {
    if constexpr (Op::kPresent) sums[k] = sums[k] + a;
  }
  DEVICE void add_product(int k, const Values& a, const Values& b) {
    if constexpr (Op::kPresent) sums[k] = multiply_add(a, b, sums[k]);
  }

  // Every thread of the block must call this.
  DEVICE void store(const Args& args, const T& tile, i64 row, bool follows_another = false) const {
    if constexpr (Op::kPresent) {
      using F = Fragment<Op, T>;
      char* const start = args.addresses[Op::kSlot] + row * args.strides[Op::kSlot][0];
      UNROLL for (int k = 0; k < T::kVectors; k++) {
        const Values total = over_teams(tile, lane_tree<T::kLanes, 32>(sums[k], Sum{}), k, follows_another);
        if (tile.team == 0) F::store(args, tile, start, tile.row == 0, k, F::Bits::pack(total));
      }
    }
  }

  // Where this thread's row of the tile has added up a whole group alone. The sums then start afresh.
  DEVICE void store_own(const Args& args, const T& tile, bool live, i64 group) {
    if constexpr (Op::kPresent) {
      using F = Fragment<Op, T>;
      char* const start = args.addresses[Op::kSlot] + group * args.strides[Op::kSlot][0];
      UNROLL for (int k = 0; k < T::kVectors; k++) {
        F::store(args, tile, start, live, k, F::Bits::pack(sums[k]));
        sums[k] = Values(0);
      }
    }
  }

 private:
  // The first team gets the result.
  DEVICE static Values over_teams(const T& tile, Values total, int k, bool follows_another) {
    if constexpr (T::kTeams > 1) {
      auto& of_teams = shared<TeamSums<T>>().of_teams;
      const int place = tile.warp % T::kWarps * T::kLanes + tile.lane;
      if (k > 0 || follows_another) block_barrier();  // the first team may still be reading the last sums
      if (thread_index() % 32 < T::kLanes) of_teams[tile.team][place] = total;
      block_barrier();
      if (tile.team == 0)
        UNROLL for (int team = 1; team < T::kTeams; team++) total = total + of_teams[team][place];
    }
    return total;
  }

  Values sums[T::kVectors];
};
