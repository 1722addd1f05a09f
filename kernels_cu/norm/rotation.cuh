// The rotary embedding. With P the swap of each pair's two columns, and s the sine with its sign
// turned for a pair's first column:
//   y = norm * cos + P(norm) * s, and dnorm = dy * cos + P(dy * s)
//
// With kRotatesFirst, x takes the norm's place there, and the norm takes the result.
// With kSkipsTokens, an infinite sine marks a token that passes. A sine of 0 would turn its infinities' partners to NaN.
//
// The planner says where P finds its values. In memory they are always to be had: the thread loads
// its partners' inputs and works them out again, so no tile has to hold both columns of a pair.
#include "norm/element.cuh"
#include "norm/heads.cuh"

constexpr bool kRotates = Cos::kPresent, kRotatesLast = kRotates && !kRotatesFirst;
// What is rotated has this format, where the steps are rounded.
using TurnedFormat = Choose<kRotatesFirst && kStepwise, X::Format, Choose<kRotatesFirst, float64, NormFormat>>;

template <class T> class Rotation {
 public:
  using Values = typename T::Values;
  static constexpr bool kReloads = T::kPartner == Partner::kInMemory;
  static constexpr bool kWorksOnPackets = kOne16BitFormat<TurnedFormat, Cos::Format, Sin::Format> && Table<Cos, T>::kSharing == 1;

  // Each table has the entries of the thread's own columns, or those of their partners.
  template <bool kPartnersCos = false, bool kPartnersSin = kReloads && kBackward>
  DEVICE void load(const Args& args, const T& tile, const Row& row) {
    cos.template load<kPartnersCos>(args, tile, row);
    sin.template load<kPartnersSin>(args, tile, row);
  }

  // Vector k of x, rotated. With a sign of -1, and x and the tables those of the partners, it is the partners' vector.
  DEVICE Values of_input(const T& tile, int k, const Fragment<X, T>& x, const Fragment<X, T>& partner_x, int sign = 1) const {
    const auto read = [](const Fragment<X, T>& from, int j) {
      if constexpr (kWorksOnPackets) return from.packets[j];
      else return from.values(j);
    };
    return forward(tile, k, [&](int j) { return read(x, j); }, [&] { return read(partner_x, k); }, sign);
  }

  // `at(k)` gives the thread's own vector k, and `reloaded()` the partners of this one. Every lane must call these.
  template <class At, class Reloaded>
  DEVICE Values forward(const T& tile, int k, At at, Reloaded reloaded, int sign = 1) const {
    const auto own = at(k), other = swapped(k, at, reloaded);
    if constexpr (kWorksOnPackets) {
      const auto s = own.each([&](int w) {
        const u32 signs = u32(is_first(tile, k, 2 * w)) << 15 ^ u32(is_first(tile, k, 2 * w + 1)) << 31;
        return sin.packets[k].words[w] ^ signs ^ (sign < 0 ? 0x80008000 : 0);
      });
      return where_rotated(tile, k, (own * cos.packets[k] + other * s).template unpack<Acc>(), own.template unpack<Acc>());
    } else {
      const Values turned = other * signed_sin(tile, k, sign);
      if constexpr (!kStepwise) return where_rotated(tile, k, multiply_add(own, cos.values(k), turned), own);
      const Values sum = round_to<CosFormat>(own * cos.values(k)) + round_to<SinFormat>(turned);
      return where_rotated(tile, k, round_to<RotatedFormat>(sum), own);
    }
  }
  template <class At, class Reloaded> DEVICE Values backward(const T& tile, int k, At at, Reloaded reloaded) const {
    const auto own_product = [&](int j) { return at(j) * signed_sin(tile, j, 1); };
    const Values other = swapped(k, own_product, [&] { return reloaded() * signed_sin(tile, k, -1); });
    return where_rotated(tile, k, multiply_add(at(k), cos.values(k), other), at(k));
  }

 private:
  static constexpr int kApart = kHalf / (T::kLanes * T::kElements);  // vectors, where a thread holds both

  template <class At, class Reloaded> DEVICE static auto swapped(int k, At at, Reloaded reloaded) {
    if constexpr (kReloads) return reloaded();
    else if constexpr (T::kPartner == Partner::kInThread) return at(k < kApart ? k + kApart : k < 2 * kApart ? k - kApart : k);
    else return exchanged(at(k));
  }
  // With another lane's, or each with its neighbour.
  DEVICE static Values exchanged(const Values& own) {
    return Values::each([&](int i) {
      return T::kPartner == Partner::kInWarp ? shuffle_xor(own.at[i], kHalf / T::kElements) : own.at[i ^ 1];
    });
  }
  template <class Bits> DEVICE static Bits exchanged(const Bits& own) {
    return Bits::each([&](int w) {
      const u32 word = own.words[w];
      return T::kPartner == Partner::kInWarp ? shuffle_xor(word, kHalf / T::kElements) : funnel_shift(word, word, 16);
    });
  }

  DEVICE static bool is_first(const T& tile, int k, int i) {
    if constexpr (T::kPartner == Partner::kInVector) return i % 2 == 0;
    else if constexpr (T::kPartner == Partner::kInThread) return k < kApart;
    else return HeadColumn::of(tile, k, i).is_first();
  }
  DEVICE Values signed_sin(const T& tile, int k, Acc sign) const {
    return sin.values(k) * Values::each([&](int i) { return is_first(tile, k, i) ? -sign : sign; });
  }
  DEVICE Values where_rotated(const T& tile, int k, const Values& rotated, const Values& passed) const {
    return Values::each([&](int i) {
      const bool rotates = T::kPartner == Partner::kInThread ? k < 2 * kApart : HeadColumn::of(tile, k, i).rotates();
      const bool is_skipped = kSkipsTokens && sin.values(k).at[i] > kLargestFloat;
      return rotates && !is_skipped ? rotated.at[i] : passed.at[i];
    });
  }

  Table<Cos, T> cos;
  Table<Sin, T> sin;
};
