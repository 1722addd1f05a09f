// An MLP's activations: curve(a), or gated, curve(a) * (b + linear_offset), where a and b are the
// two halves of fc1's output. `limit` caps a and clamps b.
#include "device/formats.cuh"
#include "device/sigmoid.cuh"

enum class Curve { kGelu, kQgelu, kRelu, kSrelu, kSilu, kSigmoid, kExactgelu };

// The output at one element, and its derivatives. With kStepwise the curve is rounded to Format before b multiplies it.
template <class Format, class Acc, Curve kCurve, bool kGated, bool kStepwise> struct Activated {
  Acc value, by_a, by_b;

  template <class Args> DEVICE Activated(const Args& args, Acc uncapped, Acc unclamped) {
    const Acc a = uncapped > args.limit ? args.limit : uncapped;
    if constexpr (kCurve == Curve::kRelu || kCurve == Curve::kSrelu) {
      const Acc positive = a < 0 ? 0 : a;
      value = kCurve == Curve::kRelu ? positive : positive * positive;
      by_a = kCurve == Curve::kRelu ? Acc(a > 0) : 2 * positive;
    } else if constexpr (kCurve == Curve::kExactgelu) {
      constexpr Acc kRootOfHalf = 0.7071067811865476, kPeakDensity = 0.3989422804014327;
      const Acc share = Acc(0.5) * (1 + error_function(a * kRootOfHalf));
      value = a * share;
      by_a = share + a * kPeakDensity * exponential(Acc(-0.5) * a * a);
    } else {
      // The rest are sigmoid(z), or a * sigmoid(z). GELU's tanh form is that too, with z twice the tanh's argument.
      constexpr Acc kLinear = 1.5957691216057308, kCubic = kLinear * Acc(0.044715);
      const Acc gain = kCurve == Curve::kGelu ? kLinear + kCubic * a * a : kCurve == Curve::kQgelu ? args.alpha : 1;
      const Acc z_slope = kCurve == Curve::kGelu ? kLinear + 3 * kCubic * a * a : gain;
      const Acc s = sigmoid<sizeof(Format) == 2>(gain * a), s_slope = s * (1 - s) * z_slope;
      value = kCurve == Curve::kSigmoid ? s : a * s;
      by_a = kCurve == Curve::kSigmoid ? s_slope : s + a * s_slope;
    }
    by_a = uncapped > args.limit ? 0 : by_a;
    if constexpr (kStepwise) value = round_to<Format>(Vector<Acc, 1>(value)).at[0];
    if constexpr (kGated) {
      const bool is_clamped = magnitude(unclamped) > args.limit;
      const Acc b = (is_clamped ? (unclamped < 0 ? -args.limit : args.limit) : unclamped) + args.linear_offset;
      by_b = is_clamped ? 0 : value;
      by_a *= b;
      value *= b;
    }
  }
};
