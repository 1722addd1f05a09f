// Sums along a row, in the one order that every tile and both paths share: four adjacent columns
// in turn, then a binary tree over those sums, neighbours first, padded with zeros. Lanes, vectors,
// warps, blocks and spans each cover a subtree, so none of them changes a bit of the result.
#include "tile/tile.cuh"

struct Sum {
  template <class V> DEVICE V operator()(const V& a, const V& b) const { return a + b; }
};
// For magnitudes, so that zero is neutral here too.
struct Largest {
  template <class V> DEVICE V operator()(const V& a, const V& b) const {
    return V::each([&](int i) { return larger(a.at[i], b.at[i]); });
  }
};

// The tree over one vector's a * b.
template <int N> DEVICE Acc dot(const Vector<Acc, N>& a, const Vector<Acc, N>& b) {
  static_assert(N == 4 || N == 8);
  Acc fours[N / 4] = {};
  UNROLL for (int i = 0; i < N; i++) fours[i / 4] = multiply_add(a.at[i], b.at[i], fours[i / 4]);
  return N == 4 ? fours[0] : add(fours[0], fours[N / 4 - 1]);
}

template <class V, int N, class Combine> DEVICE V tree(V (&values)[N], Combine combine) {
  UNROLL for (int step = 1; step < N; step *= 2)
    UNROLL for (int i = 0; i + step < N; i += 2 * step) values[i] = combine(values[i], values[i + step]);
  return values[0];
}

// The tree over the lanes whose numbers differ in the bits from kFirst up to kEnd. Each gets the result.
template <int kFirst, int kEnd, class V, class Combine> DEVICE V lane_tree(V value, Combine combine) {
  UNROLL for (int mask = kFirst; mask < kEnd; mask *= 2)
    value = combine(value, V::each([&](int i) { return shuffle_xor(value.at[i], mask); }));
  return value;
}

DEVICE constexpr int ceil_power_of_two(int n) { return n <= 1 ? 1 : 2 * ceil_power_of_two((n + 1) / 2); }

// Combines N values at once over a span. Every thread of the block, or cluster, must take part.
template <class T, int N> class SpanReducer {
 public:
  using Value = Vector<Acc, N>;

  DEVICE explicit SpanReducer(const T& tile) : tile(tile) {
    if constexpr (T::kCluster > 1) {
      if (thread_index() < 2) open_mailbox(&shared<Exchange>().mailboxes[thread_index()]);
      cluster_arrive();
    }
  }

  // `parts` has one value for each of the thread's vectors, and is overwritten.
  template <class Combine = Sum> DEVICE Value operator()(Value (&parts)[T::kVectors], Combine combine = {}) {
    UNROLL for (int k = 0; k < T::kVectors; k++) parts[k] = lane_tree<1, T::kLanes>(parts[k], combine);
    return across_warps(tree(parts, combine), combine);
  }

  // Of one value for each thread.
  template <class Combine> DEVICE Value of_threads(const Value& own, Combine combine) {
    return across_warps(lane_tree<1, T::kLanes>(own, combine), combine);
  }

 private:
  template <class Combine> DEVICE Value across_warps(const Value& of_warp, Combine combine) {
    if constexpr (kWarps == 1) return of_warp;
    else return gather(publish(of_warp), combine);
  }

  static constexpr int kWarps = T::kWarps * T::kCluster, kPadded = ceil_power_of_two(kWarps);
  // Reading eight values costs a thread less than three shuffles do.
  static constexpr int kEach = kPadded <= 8 ? kPadded : kPadded / T::kLanes > 8 ? kPadded / T::kLanes : 8;

  // Where a warp holds several rows, a pitch of whole lines would put them all in one bank.
  static constexpr int kPitch = kPadded + (T::kLanes < 32 && kPadded > 4 ? 4 : 0);

  // Two sets are used in turn: a warp can be one exchange ahead of the slowest reader, but not two.
  struct alignas(16) Exchange {
    Value of_warps[2][T::kRows][kPitch];
    u64 mailboxes[2];
  };

  DEVICE const Value* publish(const Value& of_warp) {
    Value* const of_warps = shared<Exchange>().of_warps[turn % 2][tile.row];
    if constexpr (T::kCluster == 1) {
      if (tile.lane == 0) of_warps[tile.warp] = of_warp;
      block_barrier();
    } else {
      u64* const mailbox = &shared<Exchange>().mailboxes[turn % 2];
      if (turn == 0) cluster_wait();  // until every block has started and opened its mailboxes
      if (thread_index() == 0) expect_mail(mailbox, T::kRows * kWarps * sizeof(Value));
      const auto packet = Packet<Acc, N>::pack(of_warp);
      UNROLL for (int first = 0; first < T::kCluster; first += T::kLanes)
        if (first + tile.lane < T::kCluster)
          UNROLL for (int w = 0; w < packet.kWords; w++)
            send_mail(reinterpret_cast<u32*>(of_warps + tile.warp) + w, packet.words[w], mailbox, first + tile.lane);
      wait_for_mail(mailbox, turn / 2 % 2);
    }
    turn = turn == 4 ? 1 : turn + 1;
    return of_warps;
  }

  template <class Combine> DEVICE Value gather(const Value* of_warps, Combine combine) const {
    const int first = tile.lane % (kPadded / kEach) * kEach;
    Value values[kEach];
    UNROLL for (int i = 0; i < kEach; i++) values[i] = first + i < kWarps ? of_warps[first + i] : Value(0);
    return lane_tree<1, kPadded / kEach>(tree(values, combine), combine);
  }

  const T& tile;
  u32 turn = 0;  // modulo 4, and 0 only the first time
};
