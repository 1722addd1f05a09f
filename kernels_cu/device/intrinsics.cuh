// Every line of PTX and every CUDA builtin. The test emulator replaces this file, and only this one.
//
// ARCH is the compute capability that the launch was planned for, which may be older than the GPU.

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#if CLUSTER > 1
#define CLUSTER_DIMS __cluster_dims__(CLUSTER, 1, 1)
#else
#define CLUSTER_DIMS
#endif
#define KERNEL(name, threads, blocks_per_sm) \
  extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(threads, blocks_per_sm) rmsnorm_##name(const Args args)

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

DEVICE int thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }

// ---- Arithmetic. CuPy compiles with -ftz=true; written as PTX, float32 keeps its subnormals.

#define FLOAT_BINARY(name, op)                          \
  DEVICE float name(float a, float b) {                 \
    float r;                                            \
    asm(op " %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));  \
    return r;                                           \
  }
FLOAT_BINARY(add, "add.rn.f32")
FLOAT_BINARY(subtract, "sub.rn.f32")
FLOAT_BINARY(multiply, "mul.rn.f32")
FLOAT_BINARY(divide, "div.rn.f32")
FLOAT_BINARY(larger, "max.f32")
FLOAT_BINARY(smaller, "min.f32")
DEVICE float multiply_add(float a, float b, float c) { return __fmaf_ieee_rn(a, b, c); }
DEVICE float magnitude(float a) {
  asm("abs.f32 %0, %0;" : "+f"(a));
  return a;
}
// These three are good to about one unit in the last place, and flush subnormals.
DEVICE float rough_rsqrt(float a) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
DEVICE float rough_reciprocal(float a) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
DEVICE float rough_exp2(float a) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
DEVICE float exponential(float a) { return expf(a); }
DEVICE float error_function(float a) { return erff(a); }

DEVICE double add(double a, double b) { return __dadd_rn(a, b); }
DEVICE double subtract(double a, double b) { return __dsub_rn(a, b); }
DEVICE double multiply(double a, double b) { return __dmul_rn(a, b); }
DEVICE double divide(double a, double b) { return a / b; }
DEVICE double larger(double a, double b) { return fmax(a, b); }
DEVICE double smaller(double a, double b) { return fmin(a, b); }
DEVICE double multiply_add(double a, double b, double c) { return fma(a, b, c); }
DEVICE double magnitude(double a) { return fabs(a); }
DEVICE double rough_rsqrt(double a) { return rsqrt(a); }
DEVICE double rough_reciprocal(double a) { return 1 / a; }
DEVICE double rough_exp2(double a) { return exp2(a); }
DEVICE double exponential(double a) { return exp(a); }
DEVICE double error_function(double a) { return erf(a); }

// ---- Conversions, all to nearest even. In a packed pair, `low` has the lower address.

DEVICE u32 bits_of(float a) { return __float_as_uint(a); }
DEVICE u64 bits_of(double a) { return __double_as_longlong(a); }
DEVICE float float_from(u32 bits) { return __uint_as_float(bits); }
DEVICE double double_from(u64 bits) { return __longlong_as_double(bits); }
DEVICE float narrow(double a) {
  float r;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(r) : "d"(a));
  return r;
}
DEVICE double widen(float a) {
  double r;
  asm("cvt.f64.f32 %0, %1;" : "=d"(r) : "f"(a));
  return r;
}
DEVICE float float16_value(u16 bits) {
  float r;
  asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(bits));
  return r;
}
DEVICE u32 float16_pair(float low, float high) {
  u32 r;
#if ARCH >= 80
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(r) : "f"(low), "f"(high));
#endif
  return r;
}
#if ARCH >= 80
#define NATIVE_BFLOAT16
DEVICE u32 bfloat16_pair(float low, float high) {
  u32 r;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high));
  return r;
}
#endif
#if ARCH >= 89
#define NATIVE_FLOAT8
template <int kMantissaBits> DEVICE u32 float8_pair(float low, float high) {
  u16 r;
  if constexpr (kMantissaBits == 3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(r) : "f"(low), "f"(high));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(r) : "f"(low), "f"(high));
  return r;
}
#endif
#if ARCH >= 90
#define NATIVE_PAIRS
#define PAIR_BINARY(name, op)                                                         \
  template <bool kBfloat16> DEVICE u32 name(u32 a, u32 b) {                           \
    if constexpr (kBfloat16) asm(op ".rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));     \
    else asm(op ".rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));                          \
    return a;                                                                         \
  }
PAIR_BINARY(add_pairs, "add")
PAIR_BINARY(multiply_pairs, "mul")
#endif
// The low word of high:low shifted right by `bits` modulo 32.
DEVICE u32 funnel_shift(u32 low, u32 high, int bits) { return __funnelshift_r(low, high, bits); }

// Hides where an address came from. The compiler then steps on from it, where it would otherwise
// work out each later address afresh or keep them all in registers.
DEVICE char* opaque(char* address) {
  asm("" : "+l"(address));
  return address;
}
// Stops the compiler from turning a branch that a whole warp takes into selects.
DEVICE void keep_branch() { asm volatile(""); }

// ---- Global memory. Every access is volatile and none is ld.global.nc: the compiler would hoist
// that above wait_for_previous_kernel().

#define LOAD_GLOBAL(load)                                                                               \
  if constexpr (kBytes == 16)                                                                           \
    asm volatile(load ".v4.u32 {%0, %1, %2, %3}, [%4];"                                                 \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from) : "memory");          \
  else if constexpr (kBytes == 8)                                                                       \
    asm volatile(load ".v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from) : "memory");     \
  else if constexpr (kBytes == 4) asm volatile(load ".u32 %0, [%1];" : "=r"(to[0]) : "l"(from) : "memory"); \
  else if constexpr (kBytes == 2) asm volatile(load ".u16 %0, [%1];" : "=r"(to[0]) : "l"(from) : "memory"); \
  else asm volatile(load ".u8 %0, [%1];" : "=r"(to[0]) : "l"(from) : "memory");

// With kLastUse the line is the first that L2 evicts, so that what this kernel writes stays there for the next.
template <int kBytes, bool kLastUse = false> DEVICE void load_global(u32* to, const char* from) {
  if constexpr (kLastUse) { LOAD_GLOBAL("ld.global.cs") }
  else { LOAD_GLOBAL("ld.global") }
}
template <int kBytes> DEVICE void store_global(char* to, const u32* from) {
  if constexpr (kBytes == 16)
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :: "l"(to), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
  else if constexpr (kBytes == 8)
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" :: "l"(to), "r"(from[0]), "r"(from[1]) : "memory");
  else if constexpr (kBytes == 4) asm volatile("st.global.u32 [%0], %1;" :: "l"(to), "r"(from[0]) : "memory");
  else if constexpr (kBytes == 2) asm volatile("st.global.u16 [%0], %1;" :: "l"(to), "r"(from[0]) : "memory");
  else asm volatile("st.global.u8 [%0], %1;" :: "l"(to), "r"(from[0]) : "memory");
}
// L2 is where the GPU's writes become coherent, so this is safe even before the previous kernel ends.
DEVICE void prefetch_to_l2(const char* address) { asm volatile("prefetch.global.L2 [%0];" :: "l"(address)); }

// ---- Shared memory.

// One object for each type T.
template <class T> DEVICE T& shared() {
  __shared__ T object;
  return object;
}
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// ---- Warps and blocks. All 32 lanes must take part.

template <class T> DEVICE T shuffle_xor(T value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE u32 shuffle_from(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }
DEVICE bool warp_any(bool condition) { return __any_sync(~0u, condition); }
DEVICE u32 warp_votes(bool condition) { return __ballot_sync(~0u, condition); }
DEVICE void warp_barrier() { __syncwarp(); }
DEVICE void block_barrier() { __syncthreads(); }

// ---- Tensor cores. All 32 lanes must take part.

// sums (16 x 8) += a (16 x 16) * the transpose of b (8 x 16), from pairs of 16-bit values. Lane 4g + t has:
//   in a[0] and a[2], two pairs of row g; in a[1] and a[3], the same columns of row g + 8; in b, the same of row g;
//   in sums[0] and sums[1], columns 2t and 2t + 1 of row g; in sums[2] and sums[3], the same of row g + 8.
// Before sm_80 there is no form for bfloat16.
template <bool kBfloat16> DEVICE void multiply_on_tensor_cores(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#if ARCH >= 80
#define MULTIPLY(format)                                                                                    \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." format "." format ".f32 "                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                            \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                 \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  if constexpr (kBfloat16) { MULTIPLY("bf16") }
  else { MULTIPLY("f16") }
#else
  static_assert(!kBfloat16);
  UNROLL for (int half = 0; half < 2; half++)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
#endif
}

// ---- Clusters (sm_90). A mailbox is an mbarrier that counts the bytes sent to its block.

DEVICE void open_mailbox(u64* mailbox) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
               :: "r"(shared_address(mailbox)) : "memory");
}
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEVICE void expect_mail(u64* mailbox, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(shared_address(mailbox)), "r"(bytes) : "memory");
}
// Writes `word` to block `rank`'s own copy of `to`, and counts it in that block's mailbox.
DEVICE void send_mail(u32* to, u32 word, u64* mailbox, int rank) {
  asm volatile(
      "{.reg .b32 to, box; mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 box, %2, %3;"
      " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %1, [box];}"
      :: "r"(shared_address(to)), "r"(word), "r"(shared_address(mailbox)), "r"(rank) : "memory");
}
// Mail comes from other blocks, so the default scope of one block would not order it before the reads that follow.
DEVICE void wait_for_mail(u64* mailbox, u32 parity) {
  u32 arrived;
  do {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
                 " selp.u32 %0, 1, 0, p;}"
                 : "=r"(arrived) : "r"(shared_address(mailbox)), "r"(parity) : "memory");
  } while (!arrived);
}

// ---- Programmatic dependent launch (sm_90). No global load or store may precede the wait.

DEVICE void wait_for_previous_kernel() {
#if DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void let_next_kernel_start() {
#if DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

#if ARCH >= 80
#define NATIVE_LARGER_OR_NAN
DEVICE float larger_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif
