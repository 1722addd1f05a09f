// One span of one row going forward, held in registers.
#include "element.cuh"
#include "reduce.cuh"
#include "statistics.cuh"

// What is normalised: x, x + residual as it is stored, or x times its gate.
template <class T> class ForwardInput {
 public:
  using Values = typename T::Values;

  DEVICE static void prefetch(const Args& args, const T& tile, const Row& row) {
    Fragment<X, T>::prefetch(args, tile, row);
    Fragment<Residual, T>::prefetch(args, tile, row);
    Fragment<Gate, T>::prefetch(args, tile, row);
  }

  DEVICE ForwardInput(const Args& args, const T& tile, const Row& row) : tile(tile) {
    x.load(args, tile, row);
    residual.load(args, tile, row);
    gate.load(args, tile, row);
  }

  // Apart from the constructor, so that other loads can be issued before these are waited for.
  // Every load of x and the residual precedes this store, as the total may overwrite either.
  DEVICE void combine(const Args& args, const Row& row) {
    UNROLL for (int k = 0; k < T::kVectors; k++) {
      if constexpr (Residual::kPresent) {
        using Wide = Choose<sizeof(Acc) == 8 || sizeof(X::Format) == 8 || sizeof(Residual::Format) == 8, double, float>;
        held.packets[k] = Bits::pack(x.template values<Wide>(k) + residual.template values<Wide>(k));
      } else if constexpr (kGateBefore) {
        held.packets[k] = Bits::pack(x.values(k) * Gating<Values>(gate.values(k)).value);
      } else {
        held.packets[k] = x.packets[k];
      }
      if constexpr (Total::kPresent)
        Fragment<Total, T>::store(args, tile, row.address<Total>(args), row.live, k, held.packets[k]);
    }
  }

  DEVICE void stay_packed(const Args& args) { held.stay_packed(args); }

  DEVICE Acc sum(int k, Acc scale) const { return dot(held.values(k), Values(scale)); }

  template <class Factor> DEVICE Acc sum_of_squares(int k, Acc mean, Factor scale) const {
    Values values = centred(held.values(k), mean);
    if constexpr (kCentered) values = tile.zero_padding(k, values);
    if constexpr (!kSame<Factor, Unscaled>) values = values * scale;
    return dot(values, values);
  }

  DEVICE Values y(const Args& args, const Parameters<T>& parameters, Statistics statistics, int k) const {
    const Values affine = parameters.apply(args, k, centred(held.values(k), statistics.mean) * statistics.rstd);
    if constexpr (kGateAfter) return affine * Gating<Values>(gate.values(k)).value;
    else return affine;
  }

 private:
  using Held = Fragment<Operand<0, HeldFormat, Access::kAligned>, T>;
  using Bits = typename Held::Bits;

  const T& tile;
  Fragment<X, T> x;
  Fragment<Residual, T> residual;
  Fragment<Gate, T> gate;
  Held held;
};

// y as the unquantised norm would have stored it, on its way to FP8.
template <class T> class Quantizer {
 public:
  using Size = Vector<Acc, 1>;

  template <class YAt> DEVICE Quantizer(const T& tile, YAt y_at) : tile(tile) {
    UNROLL for (int k = 0; k < T::kVectors; k++) {
      y[k] = round_to<OutFormat>(y_at(k));
      const auto counted = tile.zero_padding(k, y[k]);
      largest[k] = Size(0);
      UNROLL for (int i = 0; i < T::kElements; i++)
        largest[k].at[0] = larger(largest[k].at[0], magnitude(counted.at[i]));
    }
  }

  DEVICE Acc largest_in_span(SpanReducer<T, 1>& reduce) { return reduce(largest, Largest{}).at[0]; }

  // `scale` is the row's, and is ignored if blocks have their own.
  DEVICE void store(const Args& args, const Row& row, float scale) const {
    // A given scale may be 0, and 0 times an infinite inverse would be NaN.
    float inverse = divide(1.f, scale);
    if (magnitude(inverse) > kLargestFloat) inverse = inverse < 0 ? -kLargestFloat : kLargestFloat;
    UNROLL for (int k = 0; k < T::kVectors; k++) {
      if constexpr (kScaleBlock > 0) {
        constexpr int kBlockLanes = kScaleBlock / T::kElements;
        static_assert(kBlockLanes <= T::kLanes);
        scale = fp8_scale(lane_tree<1, kBlockLanes>(largest[k], Largest{}).at[0]);
        if (tile.lane % kBlockLanes == 0 && tile.holds(k))
          row.write<ScaleOut>(args, scale, (tile.first_col + tile.col(k)) / kScaleBlock);
        inverse = rough_reciprocal(scale);
      }
      ::store<Y>(args, tile, row, k, y[k] * convert<Acc>(inverse));
    }
  }

 private:
  const T& tile;
  typename T::Values y[T::kVectors];
  Size largest[T::kVectors];
};
