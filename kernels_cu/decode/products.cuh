// A warp's sums of the products of up to 16 rows with some panels. A panel is 8 rows of a matrix, and gives 8 outputs.
//
// Lane 4g + t holds 16 bytes of row g of each panel, and the same columns of the rows g and g + 8. A sum does not
// care which columns those are, so nothing is transposed or passed through shared memory on its way to a tensor core.
#include "tile/reduce.cuh"

constexpr int kPanelRows = 8, kPanelLanes = 32 / kPanelRows;

// Both classes below have the same two methods. `add` takes one packet of each set of 8 rows, and one of a panel.
// `each_sum` calls `use(row, output, sum)` once in the warp for each row and each of the panel's outputs.
template <class Format, int kRows> class TensorCoreProducts {
 public:
  template <class Bits, int kSets> DEVICE void add(const Bits (&rows)[kSets], const Bits& panel) {
    const Bits low = rows[0], high = kSets > 1 ? rows[kSets - 1] : Bits{};
    UNROLL for (int w = 0; w < Bits::kWords; w += 2)
      multiply_on_tensor_cores<kSame<Format, bfloat16>>(
          sums, {low.words[w], high.words[w], low.words[w + 1], high.words[w + 1]}, {panel.words[w], panel.words[w + 1]});
  }

  template <class Use> DEVICE void each_sum(Use use) const {
    const int lane = thread_index() % 32;
    UNROLL for (int i = 0; i < 4; i++) {
      const int row = lane / kPanelLanes + i / 2 * kPanelRows;
      if (row < kRows) use(row, lane % kPanelLanes * 2 + i % 2, sums[i]);
    }
  }

 private:
  float sums[4] = {};
};

// For float32, which tensor cores would round, and for bfloat16 before sm_80. Each lane fetches every row's packet.
template <class Format, int kRows> class ScalarProducts {
 public:
  template <class Bits, int kSets> DEVICE void add(const Bits (&rows)[kSets], const Bits& panel) {
    const auto weights = panel.template unpack<float>();
    UNROLL for (int row = 0; row < kRows; row++) {
      const int holder = row % kPanelRows * kPanelLanes + thread_index() % kPanelLanes;
      const Bits packet = Bits::each([&](int w) { return shuffle_from(rows[row / kPanelRows].words[w], holder); });
      const auto values = packet.template unpack<float>();
      UNROLL for (int i = 0; i < int(sizeof(values) / 4); i++) sums[row] = multiply_add(values.at[i], weights.at[i], sums[row]);
    }
  }

  template <class Use> DEVICE void each_sum(Use use) const {
    const int lane = thread_index() % 32;
    UNROLL for (int row = 0; row < kRows; row++) {
      const float sum = lane_tree<1, kPanelLanes>(Vector<float, 1>(sums[row]), Sum{}).at[0];
      if (lane % kPanelLanes == 0) use(row, lane / kPanelLanes, sum);
    }
  }

 private:
  float sums[kRows] = {};
};

template <class Format, int kRows>
using Products = Choose<kSame<Format, float16> || (kSame<Format, bfloat16> && ARCH >= 80),
                        TensorCoreProducts<Format, kRows>, ScalarProducts<Format, kRows>>;
