// The arithmetic on a vector of elements, with all its options, for both paths and both directions.
#include "tile/fragment.cuh"
#include "device/sigmoid.cuh"
#include "norm/statistics.cuh"

constexpr bool kGated = kActivation != Activation::kNone;
constexpr bool kGateBefore = kGated && kGateFirst, kGateAfter = kGated && !kGateFirst;
constexpr bool kActivates = kPostActivation != Activation::kNone;

template <class V> DEVICE V centred(const V& values, Acc mean) {
  if constexpr (kCentered) return values - mean;
  else return values;
}

// xhat as it meets the weight. A model that scales F.normalize by the root of the width rounds before that, too.
constexpr bool kRoundsUnitVector = sizeof(UnitFormat) < sizeof(Acc);
template <class V> DEVICE V rounded_xhat(const Args& args, const V& xhat) {
  if constexpr (!kRoundsUnitVector) return round_to<XhatFormat>(xhat);
  const V unit_vector = round_to<UnitFormat>(xhat * multiply(args.inverse_cols, args.xhat_limit));
  return round_to<XhatFormat>(unit_vector * args.xhat_limit);
}

// The activation of a gate, or the one that follows the norm, and its derivative.
template <class V, Activation kCurve = kActivation> struct Gating {
  V value, slope;

  DEVICE explicit Gating(const V& gate) {
    if constexpr (kCurve == Activation::kRelu) {  // it passes a NaN on
      value = V::each([&](int i) { return gate.at[i] <= 0 ? Acc(0) : gate.at[i]; });
      slope = V::each([&](int i) { return gate.at[i] <= 0 ? Acc(0) : Acc(1); });
    } else {
      const V sigmoid = V::each([&](int i) { return ::sigmoid<kNarrowResults>(gate.at[i]); });
      value = kCurve == Activation::kSilu ? gate * sigmoid : sigmoid;
      const V falling = value * (V(1) - sigmoid);
      slope = kCurve == Activation::kSilu ? sigmoid + falling : falling;
    }
  }

  // A gate's product with x or with the norm.
  DEVICE V times(const V& values) const { return round_to<GatedFormat>(values * round_to<CurveFormat>(value)); }
};

// The row whose parameters a row takes. Without groups all take the first, so the compiler can keep them.
DEVICE Row of_parameters(const Args& args, Row row) {
  if constexpr (!kGrouped) {
    row = Row(args, 0);
    row.live = true;
  }
  return row;
}

template <class T> struct Parameters {
  using Values = typename T::Values;
  static constexpr bool kScales = Weight::kPresent;

  Fragment<Weight, T> weight;
  Fragment<Bias, T> bias;
  Fragment<Gain, T> gain;
  Fragment<Shift, T> shift;
  Fragment<Choose<kBackward, XScale, Absent>, T> x_scale;  // going forward it belongs to the input

  template <class F> DEVICE void for_each_fragment(F use) {
    use(weight);
    use(bias);
    use(gain);
    use(shift);
    use(x_scale);
  }
  DEVICE void load(const Args& args, const T& tile, const Row& row) {
    for_each_fragment([&](auto& fragment) { fragment.load(args, tile, of_parameters(args, row)); });
  }
  DEVICE void prefetch(const Args& args, const T& tile, const Row& row) {
    for_each_fragment([&](auto& fragment) {
      if (fragment.kPerGroup) fragment.prefetch(args, tile, row);
    });
  }
  DEVICE void stay_packed(const Args& args) {
    for_each_fragment([&](auto& fragment) { fragment.stay_packed(args); });
  }

  DEVICE Values scale(const Args& args, int k) const {
    if constexpr (kOffsetsWeight) return weight.values(k) + args.weight_offset;
    else return weight.values(k);
  }
  DEVICE Values scaled(const Args& args, int k, const Values& values) const {
    if constexpr (kScales) return values * scale(args, k);
    else return values;
  }

  // xhat * weight + bias. Here and below, a format is float64, which rounds nothing, unless an option says otherwise.
  DEVICE Values apply(const Args& args, int k, const Values& exact_xhat) const {
    return round_to<NormFormat>(unrounded(args, k, exact_xhat));
  }
  // The same as a packet, where the norm is rounded to 16 bits.
  DEVICE auto apply_packed(const Args& args, int k, const Values& exact_xhat) const {
    using Bits = Packet<NormFormat, T::kElements>;
    if constexpr (kOne16BitFormat<NormFormat, XhatFormat, Weight::Format> && !kOffsetsWeight && !Bias::kPresent)
      return Bits::pack(kRoundsUnitVector ? rounded_xhat(args, exact_xhat) : exact_xhat) * weight.packets[k];
    else return Bits::pack(unrounded(args, k, exact_xhat));
  }

  DEVICE Values gained(int k, const Values& values) const {
    if constexpr (Gain::kPresent) return values * factor(k);
    else return values;
  }
  // That times 1 + gain, plus the shift.
  DEVICE Values modulate(const Args& args, int k, const Values& exact_xhat) const {
    if constexpr (kOne16BitFormat<NormFormat, Gain::Format, Shift::Format>) {
      const auto ones = Packet<NormFormat, T::kElements>::pack(Values(1));
      return (apply_packed(args, k, exact_xhat) * (gain.packets[k] + ones) + shift.packets[k]).template unpack<Acc>();
    }
    const Values norm = apply(args, k, exact_xhat);
    if constexpr (Gain::kPresent && Shift::kPresent && !kStepwise) return multiply_add(norm, factor(k), shift.values(k));
    const Values product = round_to<GainedFormat>(gained(k, norm));
    if constexpr (Shift::kPresent) return round_to<ShiftedFormat>(product + shift.values(k));
    else return product;
  }

  // The xhat that gave y. A weight of zero has lost it, and gives 0; one near zero magnifies y's
  // rounding, so the result is held within the bound of a true xhat. NaN stays NaN.
  DEVICE Values undo(const Args& args, int k, const Values& y) const {
    const Values product = Bias::kPresent ? y - bias.values(k) : y;
    if constexpr (!kScales) return product;
    const Values divisor = scale(args, k);
    return Values::each([&](int i) {
      const bool lost = magnitude(divisor.at[i]) < Acc(kSmallestNormalFloat);
      const Acc xhat = multiply(product.at[i], lost ? Acc(0) : rough_reciprocal(divisor.at[i]));
      return magnitude(xhat) > args.xhat_limit ? (xhat < 0 ? -args.xhat_limit : args.xhat_limit) : xhat;
    });
  }

 private:
  DEVICE Values unrounded(const Args& args, int k, const Values& exact_xhat) const {
    const Values xhat = rounded_xhat(args, exact_xhat);
    if constexpr (kScales && Bias::kPresent && sizeof(ProductFormat) >= sizeof(Acc))
      return multiply_add(xhat, scale(args, k), bias.values(k));
    const Values product = round_to<ProductFormat>(scaled(args, k, xhat));
    if constexpr (Bias::kPresent) return product + bias.values(k);
    else return product;
  }
  DEVICE Values factor(int k) const { return round_to<FactorFormat>(gain.values(k) + Acc(1)); }
};
