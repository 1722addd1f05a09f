// The logistic function, for gates and activations.
#include "device/intrinsics.cuh"

// The quick exponential's error grows with z, to 2^-17. A 16-bit result cannot show that.
template <bool kQuick, class T> DEVICE T sigmoid(T z) {
  const T e = kQuick ? rough_exp2(multiply(z, T(-1.4426950408889634))) : exponential(multiply(z, T(-1)));
  return rough_reciprocal(add(T(1), e));
}
