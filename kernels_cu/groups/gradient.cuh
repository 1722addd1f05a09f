// What both of GroupNorm's backward passes work out from x and dy.
#include "groups/patch.cuh"

struct NormAgain {
  Values mean, rstd, weight, bias;

  DEVICE NormAgain(const Args& args, const Patch& patch)
      : mean(patch.statistic<Mean>(args)), rstd(patch.statistic<Rstd>(args)),
        weight(patch.parameter<Weight>(args, 1)), bias(patch.parameter<Bias>(args, 0)) {}

  DEVICE Values xhat(const Values& x) const { return (x - mean) * rstd; }

  // The gradient of xhat * weight + bias.
  DEVICE Values dnorm(const Values& xhat, const Values& dy) const {
    if constexpr (!kActivates) return dy;
    else return dy * Gating<Values, kPostActivation>(round_to<NormFormat>(multiply_add(xhat, weight, bias))).slope;
  }
};
