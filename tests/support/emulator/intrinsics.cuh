// kernels_cu/device/intrinsics.cuh for the CPU. It includes no standard header, to compile quickly.
#include "scheduler.h"

#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define KERNEL(name, threads, blocks_per_sm)                                                     \
  static void body(const Args& args);                                                            \
  extern "C" void rmsnorm_##name(const void* args) { body(*static_cast<const Args*>(args)); }    \
  static void body(const Args& args)

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

DEVICE int thread_index() { return emulated.thread; }
DEVICE u32 block_index() { return emulated.block; }
DEVICE u32 block_count() { return emulated.blocks; }

DEVICE float flushed(float a) { return __builtin_fabsf(a) < 0x1p-126f ? __builtin_copysignf(0, a) : a; }
DEVICE double flushed(double a) { return a; }
#define ARITHMETIC(T, suffix)                                                              \
  DEVICE T add(T a, T b) { return a + b; }                                                 \
  DEVICE T subtract(T a, T b) { return a - b; }                                            \
  DEVICE T multiply(T a, T b) { return a * b; }                                            \
  DEVICE T divide(T a, T b) { return a / b; }                                              \
  DEVICE T larger(T a, T b) { return __builtin_fmax##suffix(a, b); }                       \
  DEVICE T smaller(T a, T b) { return __builtin_fmin##suffix(a, b); }                      \
  DEVICE T multiply_add(T a, T b, T c) { return __builtin_fma##suffix(a, b, c); }          \
  DEVICE T magnitude(T a) { return __builtin_fabs##suffix(a); }                            \
  DEVICE T rough_rsqrt(T a) { return 1 / __builtin_sqrt##suffix(flushed(a)); }             \
  DEVICE T rough_reciprocal(T a) { return flushed(1 / flushed(a)); }                       \
  DEVICE T rough_exp2(T a) { return flushed(__builtin_exp2##suffix(a)); }                  \
  DEVICE T error_function(T a) { return __builtin_erf##suffix(a); }                        \
  DEVICE T exponential(T a) { return flushed(__builtin_exp##suffix(a)); }
ARITHMETIC(float, f)
ARITHMETIC(double, )

DEVICE u32 bits_of(float a) { return __builtin_bit_cast(u32, a); }
DEVICE u64 bits_of(double a) { return __builtin_bit_cast(u64, a); }
DEVICE float float_from(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE double double_from(u64 bits) { return __builtin_bit_cast(double, bits); }
DEVICE float narrow(double a) { return a; }
DEVICE double widen(float a) { return a; }
DEVICE float float16_value(u16 bits) {
  const u32 sign = u32(bits & 0x8000) << 16, rest = u32(bits & 0x7fff) << 13;
  return rest >= 0x0f800000 ? float_from(sign | rest | 0x7f800000) : float_from(sign | rest) * 0x1p112f;
}
DEVICE u32 float16_bits(float a) {
  const u32 sign = bits_of(a) >> 16 & 0x8000, rest = bits_of(a) & 0x7fffffff;
  if (a != a) return 0x7fff;
  if (magnitude(a) >= 65520) return sign | 0x7c00;
  if (magnitude(a) < 0x1p-14f) return sign | u32(__builtin_rintf(magnitude(a) * 0x1p24f));
  return sign | (rest + 0xfff + (rest >> 13 & 1) - 0x38000000) >> 13;
}
DEVICE u32 float16_pair(float low, float high) { return float16_bits(low) | float16_bits(high) << 16; }
DEVICE u32 funnel_shift(u32 low, u32 high, int bits) { return (u64(high) << 32 | low) >> bits % 32; }
DEVICE char* opaque(char* address) { return address; }
DEVICE void keep_branch() {}

template <int kBytes, bool kLastUse = false> DEVICE void load_global(u32* to, const char* from) {
  emulate_access(from, kBytes);
  to[0] = 0;
  __builtin_memcpy(to, from, kBytes);
}
template <int kBytes> DEVICE void store_global(char* to, const u32* from) {
  emulate_access(to, kBytes);
  __builtin_memcpy(to, from, kBytes);
}
// Reads a byte, so that AddressSanitizer checks the address.
DEVICE void prefetch_to_l2(const char* address) { (void)*static_cast<const volatile char*>(address); }

template <class T> DEVICE T& shared() {
  static char key;
  return *static_cast<T*>(emulate_shared(&key, sizeof(T)));
}

DEVICE float shuffle_xor(float value, int mask) {
  return float_from(emulate_exchange(bits_of(value))[thread_index() % 32 ^ mask]);
}
DEVICE u32 shuffle_xor(u32 value, int mask) { return emulate_exchange(value)[thread_index() % 32 ^ mask]; }
DEVICE double shuffle_xor(double value, int mask) {
  return double_from(emulate_exchange(bits_of(value))[thread_index() % 32 ^ mask]);
}
DEVICE u32 shuffle_from(u32 value, int lane) { return emulate_exchange(value)[lane]; }
DEVICE u32 warp_votes(bool condition) {
  const u64* const votes = emulate_exchange(condition);
  u32 mask = 0;
  for (int lane = 0; lane < 32; lane++) mask |= u32(votes[lane]) << lane;
  return mask;
}
DEVICE bool warp_any(bool condition) { return warp_votes(condition); }
DEVICE void warp_barrier() { emulate_exchange(0); }
DEVICE void block_barrier() { emulate_barrier(); }

template <bool kBfloat16> DEVICE void multiply_on_tensor_cores(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  static_assert(ARCH >= 80 || !kBfloat16);
  emulate_tensor_cores(sums, a, b, kBfloat16);
}

DEVICE void open_mailbox(u64* mailbox) { emulate_open_mailbox(mailbox); }
DEVICE void cluster_arrive() { emulate_cluster_arrive(); }
DEVICE void cluster_wait() { emulate_cluster_wait(); }
DEVICE void expect_mail(u64* mailbox, u32 bytes) { emulate_expect_mail(mailbox, bytes); }
DEVICE void send_mail(u32* to, u32 word, u64* mailbox, int rank) { emulate_send_mail(to, word, mailbox, rank); }
DEVICE void wait_for_mail(u64* mailbox, u32 parity) { emulate_wait_for_mail(mailbox, parity); }

DEVICE void wait_for_previous_kernel() { emulate_wait_for_previous(); }
DEVICE void let_next_kernel_start() {}
