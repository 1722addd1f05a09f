// One span of one row going forward, held in registers.
#include "norm/microscaling.cuh"
#include "norm/rotation.cuh"
#include "tile/reduce.cuh"
#include "norm/statistics.cuh"

// What is normalised: x, the total x * x_scale + x1 + residual, x times its gate, or x rotated.
template <class T> class ForwardInput {
 public:
  using Values = typename T::Values;

  DEVICE static void prefetch(const Args& args, const T& tile, const Row& row) {
    Fragment<X, T>::prefetch(args, tile, row);
    Fragment<X1, T>::prefetch(args, tile, row);
    Fragment<Residual, T>::prefetch(args, tile, row);
    Fragment<Gate, T>::prefetch(args, tile, row);
  }

  DEVICE ForwardInput(const Args& args, const T& tile, const Row& row) : tile(tile) {
    x.load(args, tile, row);
    x1.load(args, tile, row);
    residual.load(args, tile, row);
    gate.load(args, tile, row);
    x_scale.load(args, tile, of_parameters(args, row));
  }

  // It must precede the row's sum: after that, other threads may write y over x.
  DEVICE void load_rotation(const Args& args, const Row& row) {
    if constexpr (kRotates) rotation.load(args, tile, row);
    if constexpr (Rotation<T>::kReloads) {
      load_partners(partner_x, args, tile, row);
      if constexpr (kRotatesLast) {
        load_partners(partner_parameters.weight, args, tile, of_parameters(args, row));
        load_partners(partner_parameters.bias, args, tile, of_parameters(args, row));
      }
      warp_barrier();
    }
  }

  // Apart from the constructor, so that other loads can be issued before these are waited for.
  // Every load of x and the residual precedes this store, as the total may overwrite either.
  DEVICE void combine(const Args& args, const Row& row) {
    UNROLL for (int k = 0; k < T::kVectors; k++) {
      if constexpr (kHasTotal) {
        auto sum = x.template values<Wide>(k);
        if constexpr (XScale::kPresent) sum = round_to<BranchFormat>(sum * x_scale.template values<Wide>(k));
        if constexpr (X1::kPresent) sum = sum + x1.template values<Wide>(k);
        if constexpr (Residual::kPresent) sum = sum + residual.template values<Wide>(k);
        held.packets[k] = Bits::pack(sum);
        ::store<Total>(args, tile, row, k, sum);
      } else if constexpr (kGateBefore) {
        held.packets[k] = Bits::pack(Gating<Values>(gate.values(k)).times(x.values(k)));
      } else if constexpr (kRotatesFirst) {
        held.packets[k] = Bits::pack(rotation.of_input(tile, k, x, partner_x));
      } else {
        held.packets[k] = x.packets[k];
      }
      // In any other call, this operand is the staged path's copy of x.
      if constexpr (Total::kPresent && !kHasTotal)
        Fragment<Total, T>::store(args, tile, row.address<Total>(args), row.live, k, x.packets[k]);
    }
  }

  DEVICE void stay_packed(const Args& args) { held.stay_packed(args); }

  DEVICE Acc sum(int k, Acc scale) const { return dot(held.values(k), Values(scale)); }

  DEVICE Acc sum_about(int k, Acc mean, Acc scale) const {
    return dot(tile.zero_padding(k, held.values(k) - mean), Values(scale));
  }

  template <class Factor> DEVICE Acc sum_of_squares(int k, Acc mean, Factor scale) const {
    Values values = centred(held.values(k), mean);
    if constexpr (kCentered) values = tile.zero_padding(k, values);
    if constexpr (!kSame<Factor, Unscaled>) values = values * scale;
    return dot(values, values);
  }

  DEVICE Values y(const Args& args, const Parameters<T>& parameters, Statistics statistics, int k) const {
    const auto xhat = [&](int j) { return statistics.normalised(held.values(j)); };
    if constexpr (kRotatesLast) {
      const auto norm = [&](const Parameters<T>& with, int j, const Values& of) {
        if constexpr (Rotation<T>::kWorksOnPackets) return with.apply_packed(args, j, of);
        else return with.apply(args, j, of);
      };
      return rotation.forward(tile, k, [&](int j) { return norm(parameters, j, xhat(j)); },
                              [&] { return norm(partner_parameters, k, statistics.normalised(partner_x.values(k))); });
    }
    if constexpr (kGateAfter) return Gating<Values>(gate.values(k)).times(parameters.apply(args, k, xhat(k)));
    else if constexpr (kActivates) return Gating<Values, kPostActivation>(parameters.apply(args, k, xhat(k))).value;
    else return parameters.modulate(args, k, xhat(k));
  }

 private:
  static constexpr bool kHasTotal = Residual::kPresent || kStartsStream;
  static constexpr bool kAddsDoubles = sizeof(X::Format) == 8 || sizeof(Residual::Format) == 8 || sizeof(XScale::Format) == 8;
  using Wide = Choose<kAddsDoubles, double, Acc>;
  using Held = Fragment<Operand<0, HeldFormat, Access::kAligned>, T>;
  using Bits = typename Held::Bits;

  const T& tile;
  Fragment<X, T> x, partner_x;
  Fragment<X1, T> x1;
  Fragment<Residual, T> residual;
  Fragment<Gate, T> gate;
  Fragment<XScale, T> x_scale;
  Held held;
  Rotation<T> rotation;
  Parameters<T> partner_parameters;
};

// Stores vector k of y, and of its copy in another format if the call has one.
template <class T> DEVICE void store_y(const Args& args, const T& tile, const Row& row, int k, const typename T::Values& y) {
  store<Y>(args, tile, row, k, y);
  if constexpr (Copy::kPresent) store<Copy>(args, tile, row, k, round_to<OutFormat>(y));
}

// For a tile that holds whole rows. Every thread of the block, or cluster, must take part.
template <class T> DEVICE Statistics statistics_of(const Args& args, ForwardInput<T>& input, SpanReducer<T, 1>& reduce) {
  static_assert(T::kTeams == 1 || T::kWarps * T::kCluster == 1, "see mean_from");
  const auto row_sum = [&](auto part) {
    Vector<Acc, 1> parts[T::kVectors];
    UNROLL for (int k = 0; k < T::kVectors; k++) parts[k] = part(k);
    const Acc sum = reduce(parts).at[0];
    input.stay_packed(args);
    return sum;
  };
  Statistics statistics{};
  const auto find_rstd = [&] {
    statistics.rstd = rstd_from(args, statistics.missed, [&](auto scale) {
      return row_sum([&](int k) { return input.sum_of_squares(k, statistics.mean, scale); });
    });
  };
  if constexpr (kCentered)
    statistics.mean = mean_from(args, [&](Acc scale) { return row_sum([&](int k) { return input.sum(k, scale); }); });
  find_rstd();
  if (kCentered && warp_any(statistics.is_far())) {
    const Acc rest = mean_from(args, [&](Acc scale) {
      return row_sum([&](int k) { return input.sum_about(k, statistics.mean, scale); });
    });
    if (statistics.is_far()) statistics.refine(rest);
    find_rstd();
  }
  return statistics;
}

// y as the unquantised norm would have stored it, on its way to FP8.
template <class T> class Quantizer {
 public:
  using Size = Vector<Acc, 1>;

  template <class YAt> DEVICE Quantizer(const Args& args, const T& tile, const Row& row, YAt y_at) : tile(tile) {
    UNROLL for (int k = 0; k < T::kVectors; k++) {
      const auto unrounded = y_at(k);
      ::store<Normalized>(args, tile, row, k, unrounded);
      // An infinity would saturate, so it becomes NaN. A finite y that overflows its format still saturates.
      const auto finite_or_nan = multiply_add(unrounded, Acc(0), unrounded), counted = tile.zero_padding(k, finite_or_nan);
      y[k] = Bits::pack(finite_or_nan);
      largest[k] = Size(0);
      UNROLL for (int i = 0; i < T::kElements; i++)
        largest[k].at[0] = larger(largest[k].at[0], magnitude(counted.at[i]));
    }
  }

  // Unlike a sum, a maximum may be taken in any order, so the thread's own vectors go first.
  DEVICE Acc largest_in_span(SpanReducer<T, 1>& reduce) {
    return as_stored(reduce.of_threads(tree(largest, Largest{}), Largest{}));
  }

  // `scale` is the row's, and is ignored if blocks have their own.
  DEVICE void store(const Args& args, const Row& row, float scale) const {
    // A given scale may be 0, and 0 times an infinite inverse would be NaN.
    float inverse = divide(1.f, scale);
    if (magnitude(inverse) > kLargestFloat) inverse = inverse < 0 ? -kLargestFloat : kLargestFloat;
    const i64 stride = args.strides[ScaleOut::kSlot][kRowDims];
    char* const first_scale = opaque(row.address<ScaleOut>(args) + (tile.first_col + tile.col(0)) / kBlock * stride);
    UNROLL for (int k = 0; k < T::kVectors; k++) {
      if constexpr (kScaleBlock > 0) {
        constexpr int kBlockLanes = kScaleBlock / T::kElements;
        static_assert(kBlockLanes <= T::kLanes);
        scale = fp8_scale(as_stored(lane_tree<1, kBlockLanes>(largest[k], Largest{})));
        if (row.live && tile.lane % kBlockLanes == 0 && tile.holds(k))
          Packet<float, 1>::pack(Vector<float, 1>(scale)).store(first_scale + k * (T::kLanes / kBlockLanes) * stride);
        inverse = rough_reciprocal(scale);
      }
      ::store<Y>(args, tile, row, k, y[k].template unpack<Acc>() * convert<Acc>(inverse));
    }
  }

 private:
  static constexpr int kBlock = kScaleBlock ? kScaleBlock : 1;
  using Bits = Packet<OutFormat, T::kElements>;

  // Rounding keeps the order, so the largest rounded value is the rounded largest one.
  DEVICE static Acc as_stored(const Size& size) { return round_to<OutFormat>(size).at[0]; }

  const T& tile;
  Bits y[T::kVectors];
  Size largest[T::kVectors];
};
