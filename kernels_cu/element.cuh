// The arithmetic on a vector of elements, with all its options, for both paths and both directions.
#include "fragment.cuh"
#include "sigmoid.cuh"

constexpr bool kGated = kActivation != Activation::kNone;
constexpr bool kGateBefore = kGated && kGateFirst, kGateAfter = kGated && !kGateFirst;

struct Statistics {
  Acc mean, rstd;
};

template <class V> DEVICE V centred(const V& values, Acc mean) {
  if constexpr (kCentered) return values - mean;
  else return values;
}

// The activation of a gate, and its derivative.
template <class V> struct Gating {
  V value, slope;

  DEVICE explicit Gating(const V& gate) {
    const V sigmoid = V::each([&](int i) { return ::sigmoid<kNarrowResults>(gate.at[i]); });
    value = kActivation == Activation::kSilu ? gate * sigmoid : sigmoid;
    const V falling = value * (V(1) - sigmoid);
    slope = kActivation == Activation::kSilu ? sigmoid + falling : falling;
  }
};

template <class T> struct Parameters {
  using Values = typename T::Values;
  static constexpr bool kScales = Weight::kPresent;

  Fragment<Weight, T> weight;
  Fragment<Bias, T> bias;

  DEVICE void load(const Args& args, const T& tile, Row row) {
    if constexpr (!kGrouped) {
      row = Row(args, 0);
      row.live = true;
    }
    weight.load(args, tile, row);
    bias.load(args, tile, row);
  }
  DEVICE void stay_packed(const Args& args) {
    weight.stay_packed(args);
    bias.stay_packed(args);
  }

  DEVICE Values scale(const Args& args, int k) const {
    if constexpr (kOffsetsWeight) return weight.values(k) + args.weight_offset;
    else return weight.values(k);
  }
  DEVICE Values scaled(const Args& args, int k, const Values& values) const {
    if constexpr (kScales) return values * scale(args, k);
    else return values;
  }

  // xhat * weight + bias. XhatFormat and ProductFormat are Acc unless the rounding says otherwise.
  DEVICE Values apply(const Args& args, int k, const Values& exact_xhat) const {
    const Values xhat = round_to<XhatFormat>(exact_xhat);
    if constexpr (kScales && Bias::kPresent && sizeof(ProductFormat) >= sizeof(Acc))
      return multiply_add(xhat, scale(args, k), bias.values(k));
    const Values product = round_to<ProductFormat>(scaled(args, k, xhat));
    if constexpr (Bias::kPresent) return product + bias.values(k);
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
};
