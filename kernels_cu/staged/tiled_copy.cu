// Target = Source, where each is dense along another axis. The two column axes are those: first the source's, then
// the target's. A block reads a tile of 4096 elements along the one, and writes it along the other.
#include "tile/operand.cuh"

constexpr int kThreads = 256, kTileBits = 12, kTurns = (1 << kTileBits) / kThreads;
using Element = Packet<Source::Format, 1>;

// The tile is 2 to the power of this long.
DEVICE constexpr int bits(int axis) { return axis == 0 ? kFirstAxisBits : kTileBits - kFirstAxisBits; }

// The n-th element of the tile, counting along kFast first.
template <int kFast> struct TilePlace {
  int fast, slow;

  DEVICE explicit TilePlace(int n) : fast(n % (1 << bits(kFast))), slow(n >> bits(kFast)) {}
  // The padding keeps both directions free of bank conflicts.
  DEVICE int in_shared() const {
    const int unpadded = kFast == 0 ? slow << bits(0) | fast : fast << bits(0) | slow;
    return unpadded + (unpadded >> (bits(0) > 5 ? bits(0) : 5)) * (bits(1) < 5 ? 32 >> bits(1) : 1);
  }
};

// Calls use(turn, live, address, place in shared memory) for each of this thread's elements.
template <class Op, int kFast, class Use> DEVICE void for_each_element(const Args& args, Use use) {
  u32 block = block_index();
  i64 first[2];
  int left[2];
  UNROLL for (int axis = 0; axis < 2; axis++) {
    const u32 tiles = ((args.col_shape[axis] - 1) >> bits(axis)) + 1;
    first[axis] = i64(block % tiles) << bits(axis);
    const i64 rest = args.col_shape[axis] - first[axis];
    left[axis] = rest < 1 << bits(axis) ? rest : 1 << bits(axis);
    block /= tiles;
  }
  const i64* const strides = args.strides[Op::kSlot] + kRowDims;
  const auto bytes = [&](i64 fast, i64 slow) { return fast * strides[kFast] + slow * strides[1 - kFast]; };
  // A thread's number and a turn's have no bit in common, so their places add up.
  const TilePlace<kFast> own(thread_index());
  char* address = Row(args, block).address<Op>(args) + bytes(first[kFast] + own.fast, first[1 - kFast] + own.slow);
  UNROLL for (int turn = 0; turn < kTurns; turn++) {
    const TilePlace<kFast> step(turn * kThreads), next((turn + 1) * kThreads);
    const bool live = step.fast < left[kFast] - own.fast && step.slow < left[1 - kFast] - own.slow;
    use(turn, live, address, own.in_shared() + step.in_shared());
    address = opaque(address + bytes(next.fast - step.fast, next.slow - step.slow));
  }
}

KERNEL(tiled_copy, kThreads, kBlocksPerSm) {
  auto& tile = shared<Element[(1 << kTileBits) / 32 * 33]>();
  let_next_kernel_start();
  wait_for_previous_kernel();

  // A shifted load takes whole 8-byte pieces, so none of a scratch copy's last one is left unwritten.
  constexpr int kSize = sizeof(Target::Format);
  if (kPadsTarget && block_index() == 0 && thread_index() == 0)
    for (i64 at = args.rows * args.col_shape[0] * args.col_shape[1] * kSize; at % 8; at += kSize)
      Element{}.store(args.addresses[Target::kSlot] + at);

  Element loaded[kTurns] = {};
  for_each_element<Source, 0>(args, [&](int turn, bool live, char* address, int) {
    if (live) loaded[turn] = Element::load(address);
  });
  UNROLL for (int turn = 0; turn < kTurns; turn++)
    tile[TilePlace<0>(thread_index()).in_shared() + TilePlace<0>(turn * kThreads).in_shared()] = loaded[turn];
  block_barrier();
  for_each_element<Target, 1>(args, [&](int, bool live, char* address, int place) {
    const Element element = tile[place];
    if (live) element.store(address);
  });
}
