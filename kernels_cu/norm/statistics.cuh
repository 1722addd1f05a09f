// A row's mean and rstd from its sums. A row whose sum leaves Acc's range is summed again, scaled
// by a power of two; every other row keeps its bits. `sum_at(scale)` gives the row's sum over
// values multiplied by `scale`.
#include "tile/operand.cuh"

// With up to 2^32 columns, these bring the squares of any row that is too large or too small well
// inside the range.
constexpr Acc kScaleDown = sizeof(Acc) == 4 ? 0x1p-84 : 0x1p-600;
constexpr Acc kScaleUp = 1 / kScaleDown;
// Above this, squares that underflowed are too small to change the sum.
constexpr Acc kSmallestSafe = sizeof(Acc) == 4 ? 0x1p-100 : 0x1p-960;
constexpr Acc kLargestSafe = sizeof(Acc) == 4 ? kLargestFloat : 0x1.fffffffffffffp1023;

struct Statistics {
  Acc mean, rstd;
  Acc missed;  // the true mean less `mean`, where refine() has found it

  // Whether the row lies so far from zero, beside its spread, that the mean's rounding errors show in xhat.
  DEVICE bool is_far() const { return multiply(magnitude(mean), rstd) > 4; }

  // `rest` is the mean of the row's differences from `mean`.
  DEVICE void refine(Acc rest) {
    const Acc refined = add(mean, rest);
    missed = subtract(rest, subtract(refined, mean));
    mean = refined;
  }

  template <class V> DEVICE V normalised(const V& values) const {
    if constexpr (kCentered) return multiply_add(values - mean, rstd, multiply(multiply(missed, rstd), Acc(-1)));
    else return values * rstd;
  }
};

// A scale of 1 that costs no multiplication.
struct Unscaled {
  DEVICE constexpr operator Acc() const { return 1; }
};

// One Newton step makes the hardware's estimate almost correctly rounded.
DEVICE Acc inverse_sqrt(Acc value) {
  const Acc estimate = rough_rsqrt(value), root = multiply(value, estimate);
  const Acc root_error = multiply_add(value, estimate, multiply(root, Acc(-1)));
  const Acc excess = multiply_add(root_error, estimate, multiply_add(root, estimate, Acc(-1)));
  const Acc refined = multiply_add(multiply(estimate, Acc(-0.5)), excess, estimate);
  return refined == refined ? refined : estimate;  // the step turns 0 and infinity into NaN
}

// With kClamps, eps is the least length that a row counts as having. A length is rounded where F.normalize rounds it.
DEVICE Acc rstd_at_length(const Args& args, Acc length) {
  return divide(args.xhat_limit, round_to<LengthFormat>(Vector<Acc, 1>(length)).at[0]);
}
DEVICE bool is_clamped(const Args& args, Acc rstd) { return kClamps && rstd >= rstd_at_length(args, args.eps); }
DEVICE Acc clamped(const Args& args, Acc rstd) {
  if (is_clamped(args, rstd)) return rstd_at_length(args, args.eps);
  return sizeof(LengthFormat) < sizeof(Acc) ? rstd_at_length(args, divide(args.xhat_limit, rstd)) : rstd;
}

// Both functions branch on a vote of the warp, and sum_at may hold a barrier. So a block whose rows
// span several warps must have the same rows in all of them.
template <class SumAt> DEVICE Acc mean_from(const Args& args, SumAt sum_at) {
  const Acc sum = sum_at(Unscaled{}), cols = Acc(args.cols);
  const bool extreme = !(magnitude(sum) <= kLargestSafe);
  if (!warp_any(extreme)) return divide(sum, cols);
  return multiply(divide(sum_at(extreme ? kScaleDown : 1), cols), extreme ? kScaleUp : 1);
}

// The squares are taken about a mean that falls short of the true one by `missed`.
template <class SumAt> DEVICE Acc rstd_from(const Args& args, Acc missed, SumAt sum_at) {
  if constexpr (kSkipsNorm) return 1;
  const auto variance_at = [&](auto scale, Acc eps) {
    const Acc about_mean = multiply_add(sum_at(scale), args.inverse_cols, eps), short_by = multiply(missed, Acc(scale));
    // Where the squares overflowed, so may this one, and infinity less infinity would not ask for a rescaling.
    return kCentered && about_mean <= kLargestSafe ? subtract(about_mean, multiply(short_by, short_by)) : about_mean;
  };
  const Acc eps = kClamps ? 0 : args.eps, variance = variance_at(Unscaled{}, eps);
  const Acc scale = variance < kSmallestSafe ? kScaleUp : variance > kLargestSafe ? kScaleDown : 1;
  const Acc rstd = inverse_sqrt(variance);
  if (!warp_any(scale != 1)) return clamped(args, rstd);
  return clamped(args, multiply(inverse_sqrt(variance_at(scale, multiply(multiply(eps, scale), scale))), scale));
}

// The staged path keeps two more values for each row of a centred norm: `missed`, and whether the row is far.
DEVICE Row taking_part(const Args& args, Row row) {
  if constexpr (kStage == Stage::kRefinedMean || kStage == Stage::kRefinedRstd)
    row.live &= row.read<Refinement>(args, 1) != 0;
  return row;
}

DEVICE float fp8_scale(Acc largest) { return fp8_scale<kPowerOfTwo>(convert<float>(largest), kFp8Largest); }
