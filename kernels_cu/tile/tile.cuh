// Which thread holds which columns of which row.
//
// A thread holds kVectors vectors of kElements adjacent columns. kLanes neighbouring lanes take
// turns along the row, so a warp covers one unbroken stretch of 32 / kLanes rows. kWarps such warps
// lie side by side as a team, continued through the kCluster blocks of a cluster, and cover a span.
// A block stacks kTeams teams, each on rows of its own.
//
// kCols is the row's width if one span covers it, and 0 if the row is cut into args.spans spans.
#include "tile/operand.cuh"

template <int kElements_, int kVectors_, int kLanes_, int kWarps_, int kTeams_, int kCluster_, int kCols,
          Partner kPartner_>
struct Tile {
  static constexpr int kElements = kElements_, kVectors = kVectors_, kLanes = kLanes_;
  static constexpr int kWarps = kWarps_, kTeams = kTeams_, kCluster = kCluster_;
  static constexpr int kThreads = 32 * kWarps * kTeams, kRows = 32 / kLanes * kTeams;
  static constexpr int kWarpSpan = kLanes * kVectors * kElements, kSpan = kWarpSpan * kWarps * kCluster;
  static constexpr Partner kPartner = kPartner_;
  static constexpr bool kIsPadded = kCols != kSpan;
  using Values = Vector<Acc, kElements>;

  int lane, warp, team, row;  // lane and warp count along the row; team and row within the block
  i64 first_col;              // of the span
  int cols;                   // in the span

  DEVICE Tile(const Args& args, u32 span = 0) {
    const u32 thread = thread_index();
    lane = thread % kLanes;
    warp = (kWarps > 1 ? thread / 32 % kWarps : 0) + block_index() % kCluster * kWarps;
    team = kTeams > 1 ? thread / (32 * kWarps) : 0;
    row = team * (32 / kLanes) + thread % 32 / kLanes;
    first_col = kCols ? 0 : i64(span) * kSpan;
    cols = kCols ? kCols : args.cols - first_col < kSpan ? int(args.cols - first_col) : kSpan;
  }

  // Where vector k starts in the span.
  DEVICE int col(int k) const { return warp * kWarpSpan + (k * kLanes + lane) * kElements; }
  DEVICE int warp_col(int k) const { return warp * kWarpSpan + k * kLanes * kElements; }
  // Whether the whole warp's vector k lies past the row's end, so that work on it can be skipped.
  DEVICE bool is_idle(int k) const {
    return (!kCols || kSpan - kWarpSpan + k * kLanes * kElements >= kCols) && warp_col(k) >= cols;
  }
  // Whether only a row's first lane has columns in vector k.
  DEVICE static constexpr bool is_remnant(int k) {
    return kCols && kSpan == kWarpSpan && kCols <= (k * kLanes + 1) * kElements;
  }
  // Whether this element of vector k may lie past the row's end although the vector starts before it.
  DEVICE static constexpr bool may_overhang(int k, int element) {
    if (kCols == 0) return kRagged && element > 0;
    return kCols % kElements > 0 && element >= kCols % kElements && k == kCols / (kElements * kLanes) % kVectors;
  }
  DEVICE bool holds(int k, int element = 0) const {
    if (kCols && kSpan - kWarpSpan + (k + 1) * kLanes * kElements <= kCols) return true;
    return col(k) + (!may_overhang(k, element) ? 0 : kCols ? kElements - 1 : element) < cols;
  }
  // This thread's row, when the rows are dealt out kRows at a time.
  DEVICE Index row_in(Index deal) const { return deal * kRows + row; }
  // One thread of each row writes its statistics.
  DEVICE bool leads() const { return lane == 0 && warp == 0; }

  DEVICE Values zero_padding(int k, const Values& values) const {
    return Values::each([&](int i) { return holds(k, i) ? values.at[i] : Acc(0); });
  }
};
