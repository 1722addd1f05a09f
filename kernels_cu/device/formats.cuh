// Number formats: vectors of values to compute with, packets of their stored bits, and conversions.
#include "device/intrinsics.cuh"

template <bool kCondition, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool kCondition, class A, class B> using Choose = typename Choice<kCondition, A, B>::Type;
template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

struct float16 { u16 bits; };
struct bfloat16 { u16 bits; };
using float32 = float;
using float64 = double;
using uint8 = unsigned char;  // of a scale in e8m0.cuh
template <int kMantissa> struct Float8 {
  static constexpr int kMantissaBits = kMantissa;
  static constexpr float kLargest = kMantissa == 3 ? 448.f : 57344.f;
  unsigned char bits;
};
using float8_e4m3fn = Float8<3>;
using float8_e5m2 = Float8<2>;

constexpr float kLargestFloat = 0x1.fffffep127f;
constexpr float kSmallestNormalFloat = 0x1p-126f;

template <class To, class From> DEVICE To convert(From value) {
  if constexpr (kSame<To, From>) return value;
  else if constexpr (kSame<To, float>) return narrow(value);
  else return widen(value);
}

#ifndef NATIVE_BFLOAT16
DEVICE u32 bfloat16_bits(float value) {
  const u32 bits = bits_of(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fff;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
DEVICE u32 bfloat16_pair(float low, float high) { return bfloat16_bits(low) | bfloat16_bits(high) << 16; }
#endif

#ifndef NATIVE_LARGER_OR_NAN
// Of two magnitudes. Their bits order as they do, with NaN above infinity.
DEVICE float larger_or_nan(float a, float b) { return (bits_of(a) & 0x7fffffff) > (bits_of(b) & 0x7fffffff) ? a : b; }
#endif

#ifndef NATIVE_FLOAT8
// Saturates: only NaN becomes NaN.
template <int kMantissaBits> DEVICE u32 float8_bits(float value) {
  constexpr int kBias = kMantissaBits == 3 ? 7 : 15, kDropped = 23 - kMantissaBits;
  if ((bits_of(value) & 0x7fffffff) > 0x7f800000) return 0x7f;
  const u32 sign = bits_of(value) >> 24 & 0x80;
  const float size = smaller(magnitude(value), Float8<kMantissaBits>::kLargest);
  const u32 bits = bits_of(size);
  if (bits < u32(128 - kBias) << 23) {
    // The last place of this float is FP8's subnormal step, so adding it does the rounding.
    constexpr u32 kRounder = u32(128 - kBias + kDropped) << 23;
    return sign | (bits_of(add(size, float_from(kRounder))) - kRounder);
  }
  const u32 rounded = (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  return sign | (rounded - ((127 - kBias) << kMantissaBits));
}
template <int kMantissaBits> DEVICE u32 float8_pair(float low, float high) {
  return float8_bits<kMantissaBits>(low) | float8_bits<kMantissaBits>(high) << 8;
}
#endif

// The FP8 scale that maps the magnitude `largest` to `limit`. It and its inverse are finite.
template <bool kPowerOfTwo = false> DEVICE float fp8_scale(float largest, float limit) {
  // Either limit is 1.75 times a power of two, so there the product is exact, and rounds up from above 1.75.
  float scale = multiply(smaller(largest, kLargestFloat), (kPowerOfTwo ? 1.75f : 1.f) / limit);
  if constexpr (kPowerOfTwo) scale = float_from((bits_of(scale) + 0x1fffff) & 0x7f800000);
  return bits_of(largest) == 0 ? 1.f : larger(scale, kSmallestNormalFloat);
}

// N values of float or double. A scalar converts to N copies of itself.
template <class T, int N> struct Vector {
  T at[N];

  Vector() = default;
  DEVICE Vector(T value) { UNROLL for (int i = 0; i < N; i++) at[i] = value; }

  template <class F> DEVICE static Vector each(F value_at) {
    Vector result;
    UNROLL for (int i = 0; i < N; i++) result.at[i] = value_at(i);
    return result;
  }
  friend DEVICE Vector operator+(const Vector& a, const Vector& b) {
    return each([&](int i) { return add(a.at[i], b.at[i]); });
  }
  friend DEVICE Vector operator-(const Vector& a, const Vector& b) {
    return each([&](int i) { return subtract(a.at[i], b.at[i]); });
  }
  friend DEVICE Vector operator*(const Vector& a, const Vector& b) {
    return each([&](int i) { return multiply(a.at[i], b.at[i]); });
  }
  friend DEVICE Vector multiply_add(const Vector& a, const Vector& b, const Vector& c) {
    return each([&](int i) { return ::multiply_add(a.at[i], b.at[i], c.at[i]); });
  }
};

// N elements of format F as they lie in memory. It moves in pieces of up to 16 bytes.
template <class F, int N> struct Packet {
  static constexpr int kBytes = N * sizeof(F), kWords = (kBytes + 3) / 4;
  static constexpr int kPieceBytes = kBytes < 16 ? kBytes : 16, kPieceWords = kPieceBytes / 4;
  u32 words[kWords];

  DEVICE static Packet load(const char* aligned) {
    Packet packet;
    UNROLL for (int b = 0; b < kBytes; b += kPieceBytes) load_global<kPieceBytes>(packet.words + b / 4, aligned + b);
    return packet;
  }
  DEVICE void store(char* aligned) const {
    UNROLL for (int b = 0; b < kBytes; b += kPieceBytes) store_global<kPieceBytes>(aligned + b, words + b / 4);
  }

  template <class T> DEVICE Vector<T, N> unpack() const {
    return Vector<T, N>::each([&](int i) {
      if constexpr (kSame<F, float64>) return convert<T>(double_from(words[2 * i] | u64(words[2 * i + 1]) << 32));
      else if constexpr (kSame<F, float32>) return convert<T>(float_from(words[i]));
      else if constexpr (kSame<F, float16>) return convert<T>(float16_value(words[i / 2] >> i % 2 * 16));
      else return convert<T>(float_from(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16));
    });
  }

  template <class T> DEVICE static Packet pack(const Vector<T, N>& values) {
    const auto single = [&](int i) { return convert<float>(values.at[i % N]); };
    Packet packet;
    UNROLL for (int w = 0; w < kWords; w++) {
      u32& word = packet.words[w];
      if constexpr (kSame<F, float64>) word = bits_of(convert<double>(values.at[w / 2])) >> w % 2 * 32;
      else if constexpr (kSame<F, float32>) word = bits_of(single(w));
      else if constexpr (kSame<F, float16>) word = float16_pair(single(2 * w), single(2 * w + 1));
      else if constexpr (kSame<F, bfloat16>) word = bfloat16_pair(single(2 * w), single(2 * w + 1));
      else if constexpr (kSame<F, uint8>) word = 0;  // store_e8m0 writes those
      else word = float8_pair<F::kMantissaBits>(single(4 * w), single(4 * w + 1)) |
                  float8_pair<F::kMantissaBits>(single(4 * w + 2), single(4 * w + 3)) << 16;
    }
    return packet;
  }

  template <class WordAt> DEVICE static Packet each(WordAt word_at) {
    Packet packet;
    UNROLL for (int w = 0; w < kWords; w++) packet.words[w] = word_at(w);
    return packet;
  }
  // For the 16-bit formats. Either way gives the same bits, and pairs take an eighth of the instructions.
#ifdef NATIVE_PAIRS
  DEVICE Packet operator+(const Packet& b) const {
    return each([&](int w) { return add_pairs<kSame<F, bfloat16>>(words[w], b.words[w]); });
  }
  DEVICE Packet operator*(const Packet& b) const {
    return each([&](int w) { return multiply_pairs<kSame<F, bfloat16>>(words[w], b.words[w]); });
  }
#else
  DEVICE Packet operator+(const Packet& b) const { return pack(unpack<float>() + b.template unpack<float>()); }
  DEVICE Packet operator*(const Packet& b) const { return pack(unpack<float>() * b.template unpack<float>()); }
#endif
};

// Whether all are one 16-bit format, so that steps which round to it can work on packets.
template <class F, class... Others> constexpr bool kOne16BitFormat = sizeof(F) == 2 && (kSame<F, Others> && ...);

template <class F, class T, int N> DEVICE Vector<T, N> round_to(const Vector<T, N>& values) {
  if constexpr (sizeof(F) >= sizeof(T)) return values;
  else return Packet<F, N>::pack(values).template unpack<T>();
}
