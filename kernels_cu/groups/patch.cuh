// GroupNorm's share of work. A block takes a patch of one sample: a few channels, over one chunk of the positions.
//
// Channels first, a row is one channel and its columns are positions. Channels last, a row is one position and its
// columns are channels. Either way a thread keeps its channels and steps through the chunk, a vector at a time.
//
// Of Args, `rows` counts the samples, `spans` the chunks of a channel, and `walkers` a thread's steps.
#include "norm/element.cuh"
#include "tile/reduce.cuh"

using Values = RowTile::Values;
constexpr int kElements = RowTile::kElements;
constexpr int kChannelsOfThread = kChannelsLast ? kElements : 1;
constexpr int kChannelsOfBlock = kChannelsLast ? RowTile::kSpan : RowTile::kRows;
// So many neighbours among a thread's channels are always of one group, and share a register for each statistic.
constexpr int kLowestBitOfGroup = kChannelsOfGroup & -kChannelsOfGroup;
constexpr int kChannelsAlike = kLowestBitOfGroup < kChannelsOfThread ? kLowestBitOfGroup : kChannelsOfThread;

DEVICE u32 channel_count(const Args& args) { return u32(args.groups) * kChannelsOfGroup; }

// For what lies along samples and one more axis, as a statistic does along groups, or a parameter along channels.
template <class Op> DEVICE char* entry(const Args& args, u32 sample, u32 index) {
  return args.addresses[Op::kSlot] + sample * args.strides[Op::kSlot][0] + index * args.strides[Op::kSlot][1];
}
template <class To, class Format> DEVICE To read_at(const char* address) {
  return Packet<Format, 1>::load(address).template unpack<To>().at[0];
}
template <class Op> DEVICE Acc read_entry(const Args& args, u32 sample, u32 index, Acc absent = 0) {
  if constexpr (Op::kPresent) return read_at<Acc, typename Op::Format>(entry<Op>(args, sample, index));
  else return absent;
}
template <class Op> DEVICE void write_entry(const Args& args, u32 sample, u32 index, Acc value) {
  if constexpr (Op::kPresent) {
    const auto bits = Packet<typename Op::Format, 1>::pack(Vector<Acc, 1>(value));
    store_global<sizeof(typename Op::Format)>(entry<Op>(args, sample, index), bits.words);
  }
}

// A group's first element. Its sums are taken about that, so that a large mean does not cancel the variance.
template <class T> DEVICE T group_pivot(const Args& args, u32 sample, u32 group) {
  const i64* const strides = args.strides[X::kSlot];
  const i64 offset = sample * strides[0] + i64(group) * kChannelsOfGroup * strides[kChannelsLast ? kRowDims : 1];
  return read_at<T, X::Format>(args.addresses[X::kSlot] + offset);
}

// Each channel has two sums for each chunk. Those of one group of one sample lie together.
using ChunkSums = Packet<SpanSums::Format, 2>;
DEVICE char* chunk_sums_of(const Args& args, u32 sample, u32 chunk, u32 channel) {
  const i64 group = i64(sample) * args.groups + channel / kChannelsOfGroup;
  const i64 index = (group * args.spans + chunk) * kChannelsOfGroup + channel % kChannelsOfGroup;
  return args.addresses[SpanSums::kSlot] + index * ChunkSums::kBytes;
}

// Where one of a thread's vectors lies.
struct Step {
  RowTile tile;
  Row row;

  DEVICE int count() const {
    if constexpr (kChannelsLast) return row.live;
    const int left = tile.cols - tile.col(0);
    return !row.live || left < 0 ? 0 : left < kElements ? left : kElements;
  }
  // Zero for each element past the end.
  template <class V> DEVICE V held(const V& values) const {
    return V::each([&](int i) { return row.live && tile.holds(0, i) ? values.at[i] : 0; });
  }
};

struct Patch {
  u32 sample, chunk, strip;  // a strip is the block's channels

  DEVICE Patch(const Args& args, u32 block) {
    const u32 strips = (channel_count(args) + kChannelsOfBlock - 1) / kChannelsOfBlock, chunks = u32(args.spans);
    // Neighbouring blocks take neighbouring memory.
    strip = kChannelsLast ? block % strips : block / chunks % strips;
    chunk = kChannelsLast ? block / strips % chunks : block % chunks;
    sample = block / (strips * chunks);
  }

  // That of element i of this thread's vectors.
  DEVICE u32 channel(const Args& args, int i) const {
    const RowTile tile(args);
    return strip * kChannelsOfBlock + (kChannelsLast ? tile.col(0) + i : tile.row);
  }

  // `value_of(channel)` for each element of this thread's vectors. Those past the end repeat the last channel's.
  // One call serves `kRun` neighbouring channels.
  template <int kRun = 1, class F> DEVICE auto by_channel(const Args& args, F value_of) const {
    decltype(value_of(0u)) own[kChannelsOfThread / kRun];
    UNROLL for (int i = 0; i < kChannelsOfThread; i += kRun)
      own[i / kRun] = value_of(channel(args, i) < channel_count(args) ? channel(args, i) : channel_count(args) - 1);
    return Vector<decltype(value_of(0u)), kElements>::each([&](int i) { return own[i % kChannelsOfThread / kRun]; });
  }
  template <class Op> DEVICE Values parameter(const Args& args, Acc absent) const {
    return by_channel(args, [&](u32 channel) { return read_entry<Op>(args, 0, channel, absent); });
  }
  template <class Op> DEVICE Values statistic(const Args& args, u32 per_group = 1, u32 which = 0) const {
    return by_channel<kChannelsAlike>(args, [&](u32 channel) {
      return read_entry<Op>(args, sample, channel / kChannelsOfGroup * per_group + which);
    });
  }

  DEVICE Step step(const Args& args, u32 number) const {
    const u32 along = chunk * u32(args.walkers) + number;
    const RowTile tile(args, kChannelsLast ? strip : along);
    const Index within = tile.row_in(kChannelsLast ? along : strip);
    const Position<kRowDims - 1> inner(within, args.row_shape + 1);
    Row row(args, 0);
    row.position.index[0] = sample;
    UNROLL for (int d = 1; d < kRowDims; d++) row.position.index[d] = inner.index[d - 1];
    row.live = inner.index[0] < Index(args.row_shape[1]);
    return {tile, row};
  }

  // Asks L2 for the first steps. It is safe while the previous kernel runs, and hides the wait for the statistics.
  DEVICE void prefetch(const Args& args) const {
    UNROLL for (int i = 0; i < kBatch; i++) {
      const Step at = step(args, i);
      Fragment<X, RowTile>::prefetch(args, at.tile, at.row);
      Fragment<Dy, RowTile>::prefetch(args, at.tile, at.row);
    }
  }

  // Calls use(step, x, dy, is_first) for each step, with kAtOnce of them in flight. Forward has no dy.
  template <int kAtOnce = kBatch, class F> DEVICE void walk(const Args& args, F use) const {
    for (u32 first = 0; first < u32(args.walkers); first += kAtOnce) {
      Fragment<X, RowTile> x[kAtOnce];
      Fragment<Dy, RowTile> dy[kAtOnce];
      UNROLL for (int i = 0; i < kAtOnce; i++) {
        const Step at = step(args, first + i);
        x[i].load(args, at.tile, at.row);
        dy[i].load(args, at.tile, at.row);
      }
      UNROLL for (int i = 0; i < kAtOnce; i++) use(step(args, first + i), x[i], dy[i], i == 0 && first == 0);
    }
  }

  DEVICE void store_chunk_sums(const Args& args, u32 channel, const Vector<SpanSums::Format, 2>& sums) const {
    if (channel < channel_count(args)) ChunkSums::pack(sums).store(chunk_sums_of(args, sample, chunk, channel));
  }
};

// The sum of the elements that belong to this thread's channel i.
template <class T> DEVICE T of_channel(Vector<T, kElements> values, int i) {
  if constexpr (kChannelsLast) return values.at[i];
  else return tree(values.at, [](T a, T b) { return add(a, b); });
}
