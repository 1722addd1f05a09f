// Storing rows that start at any element's address. The warp's packets pass through shared memory and
// leave an element a lane, so that each store is one run of bytes. Realigning them in registers takes
// more instructions: backward at width 4099 then takes 69 microseconds against 61 (H200).
#include "tile/tile.cuh"

// Where a warp holds several rows, they must lie at one stride, and be long enough to give each lane an element.
template <class Op, class T>
constexpr bool kStoresThroughShared =
    Op::kStreamed && (T::kLanes == 32 || (T::kLanes * T::kElements >= 32 && kRowDims == 1 && !kGrouped));

template <int kBytes> struct Unsigned {
  using Type = Choose<kBytes == 1, unsigned char, Choose<kBytes == 2, u16, Choose<kBytes == 4, u32, u64>>>;
};
template <class... Ops> DEVICE constexpr int widest_shifted() {
  int size = 1;
  const int sizes[] = {(Ops::kAccess == Access::kShifted ? int(sizeof(typename Ops::Format)) : 0)...};
  for (const int each : sizes) size = each > size ? each : size;
  return size;
}
// All the results take turns in it.
template <class T> struct alignas(16) Outbox {
  u32 of_warps[T::kThreads / 32][8 * T::kElements * widest_shifted<Y, Total, Normalized, Dx, Dresidual, Dgate>()];
};

// Every lane of the warp must call this. `start` is the address of this thread's row.
template <class Op, class T, class Bits>
DEVICE void store_shifted(const Args& args, const T& tile, char* start, bool live, int k, const Bits& packet) {
  constexpr int kSize = sizeof(typename Op::Format), kRun = T::kLanes * T::kElements;
  const u32 lane = u32(thread_index()) % 32;
  const int first = tile.warp_col(k), count = tile.cols - first;  // of the columns from there to the row's end
  char* const run = start + (tile.first_col + first) * kSize;
  u32* const of_warp = shared<Outbox<T>>().of_warps[u32(thread_index()) / 32];
  warp_barrier();  // the last vector may still be leaving
  UNROLL for (int w = 0; w < Bits::kWords; w++) of_warp[lane * Bits::kWords + w] = packet.words[w];
  warp_barrier();
  const auto send = [&](bool is_wanted, char* address, int place) {
    const u64 bits = is_wanted ? reinterpret_cast<const typename Unsigned<kSize>::Type*>(of_warp)[place] : 0;
    const u32 words[2] = {u32(bits), u32(bits >> 32)};
    if (is_wanted) store_global<kSize>(address, words);
  };

  if constexpr (T::kLanes == 32) {
    // The first store is cut short, so that the others fill whole sectors.
    const int own = lane - u32(reinterpret_cast<u64>(run)) / kSize % 32;
    const int left = !live ? -32 : (count < kRun ? count : kRun) - own;
    char* const address = opaque(run + own * kSize);
    UNROLL for (int i = 0; i <= kRun; i += 32) send(i < left && (i > 0 || own >= 0), address + i * kSize, own + i);
  } else {
    const u32 live_lanes = warp_votes(live);
    const i64 stride = args.strides[Op::kSlot][0];
    char* address = run - lane / T::kLanes * stride + lane * kSize;
    UNROLL for (int row = 0; row < 32 / T::kLanes; row++) {
      const int left = live_lanes >> row * T::kLanes & 1 ? count - int(lane) : 0;
      UNROLL for (int i = 0; i < kRun; i += 32)
        if (i < count) send(i < left, address + i * kSize, row * kRun + i + lane);
      address = opaque(address + stride);
    }
  }
}
