// For up to kMostRows rows, with each step rounded to the matrices' format:
//   y        = norm(x), or without kNormalises x itself
//   output_i = y * transpose(matrix_i) + matrix_bias_i, for up to three matrices
//   output_0 = curve(output_0) with kHasCurve, or curve(output_0) * output_1 with kGlu
//   output_0 = output_0 + addend
//
// Reading the matrices takes nearly all the time, so each block computes the norm for itself. A block takes a few
// panels of one matrix, or with kGlu the same panels of both. Each of its teams has kPanels of them, and a team's
// warps share their columns, a span at a time. The warps' sums are added in their order, so every run has the same bits.
#include "device/curves.cuh"
#include "norm/forward_row.cuh"
#include "decode/products.cuh"

using Format = Matrix::Format;
using Bits = Packet<Format, PanelTile::kElements>;
using Single = Packet<Format, 1>;

constexpr int kSides = kGlu ? 2 : 1;
constexpr int kRowSets = (kMostRows + kPanelRows - 1) / kPanelRows;
constexpr int kSpans = (kWidth + PanelTile::kSpan - 1) / PanelTile::kSpan;
constexpr int kOutputsOfBlock = PanelTile::kTeams * kPanels * kPanelRows;
static_assert(PanelTile::kLanes == kPanelLanes && Bits::kBytes == 16);

// Mirrored by shared_bytes in cupy_rmsnorm/_plan/tiling/projection.py.
union alignas(16) Shared {
  // A pitch of an odd number of half lines puts the two rows that a quarter of a warp reads into different banks.
  u32 y[kNormalises ? kMostRows : 1][kNormalises ? (kWidth * sizeof(Format) + 127) / 128 * 32 + 16 : 1];
  float sums[PanelTile::kWarps][kSides][kMostRows][kOutputsOfBlock];
};

// Which outputs a block computes. The three operands of one kind have neighbouring slots.
struct BlockOutputs {
  int matrix, first, count;  // `count` is the whole matrix's

  DEVICE BlockOutputs() {
    constexpr auto blocks_for = [](int outputs) { return (outputs + kOutputsOfBlock - 1) / kOutputsOfBlock; };
    constexpr int kSecond = blocks_for(kOutputs0), kThird = kSecond + blocks_for(kOutputs1);
    const int block = block_index();
    matrix = kOutputs1 == 0 || block < kSecond ? 0 : kOutputs2 == 0 || block < kThird ? 1 : 2;
    first = (block - among(0, kSecond, kThird)) * kOutputsOfBlock;
    count = among(kOutputs0, kOutputs1, kOutputs2);
  }

  // Where row `row` and column `col` of this block's operand of that kind lie. With kGlu, `side` picks the matrix.
  template <class Op> DEVICE char* address(const Args& args, int side, i64 row, i64 col) const {
    const auto of = [&](int slot) { return args.addresses[slot] + row * args.strides[slot][0] + col * args.strides[slot][1]; };
    return among(of(Op::kSlot + side), of(Op::kSlot + (kOutputs1 > 0)), of(Op::kSlot + 2 * (kOutputs2 > 0)));
  }
  DEVICE bool has_bias(int side) const { return kBiases >> (matrix + side) & 1; }

 private:
  template <class T> DEVICE T among(T a, T b, T c) const { return matrix == 0 ? a : matrix == 1 ? b : c; }
};

DEVICE PanelTile tile_at(const Args& args, int span) {
  PanelTile tile(args, span);
  tile.first_col = span * PanelTile::kSpan;  // a tile that no span leaves padded takes itself for the whole row
  return tile;
}

// A thread's share of one span of its team's panels.
struct Panels {
  Fragment<Matrix, PanelTile> fragments[kSides][kPanels];

  DEVICE static void prefetch_first_span(const Args& args, const BlockOutputs& outputs) {
    each(args, outputs, 0, [&](int, int, const PanelTile& tile, char* start, bool live) {
      Fragment<Matrix, PanelTile>::prefetch_adjacent(tile, start, live);
    });
  }
  DEVICE void load(const Args& args, const BlockOutputs& outputs, int span) {
    each(args, outputs, span, [&](int side, int panel, const PanelTile& tile, char* start, bool live) {
      fragments[side][panel].load(args, tile, start, live);
    });
  }

 private:
  template <class Use> DEVICE static void each(const Args& args, const BlockOutputs& outputs, int span, Use use) {
    constexpr bool kAreWhole = kOutputs0 % kOutputsOfBlock + kOutputs1 % kOutputsOfBlock + kOutputs2 % kOutputsOfBlock == 0;
    const PanelTile tile = tile_at(args, span);
    UNROLL for (int side = 0; side < kSides; side++)
      UNROLL for (int panel = 0; panel < kPanels; panel++) {
        const int output = outputs.first + (tile.team * kPanels + panel) * kPanelRows + tile.row % kPanelRows;
        use(side, panel, tile, outputs.address<Matrix>(args, side, output, 0), kAreWhole || output < outputs.count);
      }
  }
};

// Puts y into shared memory, and the first block also stores it. `meanwhile` runs once x's loads are on their way.
template <class T, class Meanwhile> DEVICE void normalise(const Args& args, Meanwhile meanwhile) {
  static_assert(T::kRows == kMostRows && T::kThreads == PanelTile::kThreads);
  const T tile(args);
  const Row row(args, tile.row);
  SpanReducer<T, 1> reduce(tile);
  ForwardInput<T> input(args, tile, row);
  Parameters<T> parameters;
  parameters.load(args, tile, row);
  meanwhile();
  warp_barrier();  // or the compiler would put those loads behind the first sum, and so wait for memory twice
  input.combine(args, row);
  const Statistics statistics = statistics_of(args, input, reduce);
  UNROLL for (int k = 0; k < T::kVectors; k++) {
    if (tile.is_idle(k)) continue;
    const auto y = tile.zero_padding(k, input.y(args, parameters, statistics, k));
    const auto packet = Packet<Format, T::kElements>::pack(y);
    if (tile.col(k) < (kWidth + PanelTile::kElements - 1) / PanelTile::kElements * PanelTile::kElements)
      UNROLL for (int w = 0; w < packet.kWords; w++)
        shared<Shared>().y[tile.row][tile.col(k) * sizeof(Format) / 4 + w] = packet.words[w];
    if (block_index() == 0) store<Y>(args, tile, row, k, y);
  }
  block_barrier();
}

// The same span of y, for each set of 8 rows.
template <class T> DEVICE void load_rows(Bits (&rows)[T::kVectors][kRowSets], const Args& args, const T& tile) {
  UNROLL for (int set = 0; set < kRowSets; set++) {
    const int row = set * kPanelRows + tile.row % kPanelRows;
    if constexpr (kNormalises) {
      UNROLL for (int k = 0; k < T::kVectors; k++) {
        const int first = (int(tile.first_col) + tile.col(k)) * sizeof(Format) / 4;
        rows[k][set] = Bits{};
        if (row < kMostRows && tile.holds(k)) rows[k][set] = Bits::each([&](int w) { return shared<Shared>().y[row][first + w]; });
      }
    } else {
      Fragment<X, T> x;
      x.load(args, tile, Row(args, row));
      UNROLL for (int k = 0; k < T::kVectors; k++) rows[k][set] = x.packets[k];
    }
  }
}

DEVICE float rounded(float value) { return round_to<Format>(Vector<float, 1>(value)).at[0]; }
DEVICE float value_of(const Single& bits) { return bits.unpack<float>().at[0]; }

// One element of the block's results, from its sums to its store. Its other operands are loaded long before the sums end.
class Result {
 public:
  DEVICE void load(const Args& args, const BlockOutputs& outputs, int number) {
    row = number / kOutputsOfBlock, in_block = number % kOutputsOfBlock;
    const int col = outputs.first + in_block;
    live = row < args.rows && col < outputs.count;
    UNROLL for (int side = 0; side < kSides; side++)
      if (live && outputs.has_bias(side)) biases[side] = Single::load(outputs.address<MatrixBias>(args, side, 0, col));
    if (live && Addend::kPresent) addend = Single::load(outputs.address<Addend>(args, 0, row, col));
  }

  DEVICE void store(const Args& args, const BlockOutputs& outputs) const {
    if (!live) return;
    float result = projected(outputs, 0);
    if constexpr (kHasCurve) {
      const struct { float alpha, limit, linear_offset; } settings{kAlpha, float_from(kLimitBits), kLinearOffset};
      using Activation = Activated<Format, float, kCurve, kGlu, kRoundsCurve>;
      result = rounded(Activation(settings, result, projected(outputs, kSides - 1)).value);
    }
    if constexpr (Addend::kPresent) result = add(result, value_of(addend));
    Single::pack(Vector<float, 1>(result)).store(outputs.address<Output>(args, 0, row, outputs.first + in_block));
  }

 private:
  DEVICE float projected(const BlockOutputs& outputs, int side) const {
    float sum = 0;
    UNROLL for (int warp = 0; warp < PanelTile::kWarps; warp++) sum = add(sum, shared<Shared>().sums[warp][side][row][in_block]);
    if (outputs.has_bias(side)) sum = add(kRoundsBeforeBias ? rounded(sum) : sum, value_of(biases[side]));
    return rounded(sum);
  }

  int row, in_block;
  bool live;
  Single biases[kSides] = {}, addend = {};
};

// CUDA can cap a kernel's registers, but has no way to ask for more. This branch is never taken, and needs over 88.
DEVICE void claim_registers(const Args& args) {
  if (!args.zero) return;
  u32 words[88];
  UNROLL for (int w = 0; w < 88; w += 4) load_global<16>(words + w, args.addresses[0] + 4 * w);
  block_barrier();
  UNROLL for (int w = 0; w < 88; w += 4) store_global<16>(args.addresses[1] + 4 * w, words + w);
}

KERNEL(projection, PanelTile::kThreads, kBlocksPerSm) {
  if constexpr (kClaimsRegisters) claim_registers(args);
  const BlockOutputs outputs;
  Panels panels;
  let_next_kernel_start();
  // Loading the matrix here would save up to a microsecond more, but the kernel before this one may be writing it.
  if (int(block_index()) < kEarlyBlocks) {
    if constexpr (kNormalises) {
      Fragment<Weight, RowTile>::prefetch(args, RowTile(args), of_parameters(args, Row(args, 0)));
      Fragment<Bias, RowTile>::prefetch(args, RowTile(args), of_parameters(args, Row(args, 0)));
    }
    Panels::prefetch_first_span(args, outputs);
  }
  wait_for_previous_kernel();

  constexpr int kResults = (kMostRows * kOutputsOfBlock + PanelTile::kThreads - 1) / PanelTile::kThreads;
  Result results[kResults];
  const auto start_loads = [&] {
    panels.load(args, outputs, 0);
    UNROLL for (int i = 0; i < kResults; i++) results[i].load(args, outputs, i * PanelTile::kThreads + thread_index());
  };
  if constexpr (kNormalises) normalise<RowTile>(args, start_loads);
  else start_loads();

  Products<Format, kMostRows> products[kSides][kPanels];
  NO_UNROLL for (int span = 0; span < kSpans; span++) {
    Bits rows[PanelTile::kVectors][kRowSets];
    load_rows(rows, args, tile_at(args, span));
    UNROLL for (int k = 0; k < PanelTile::kVectors; k++)
      UNROLL for (int side = 0; side < kSides; side++)
        UNROLL for (int panel = 0; panel < kPanels; panel++)
          products[side][panel].add(rows[k], panels.fragments[side][panel].packets[k]);
    if (span + 1 < kSpans) panels.load(args, outputs, span + 1);
  }

  if constexpr (kNormalises) block_barrier();  // the sums take y's place
  const PanelTile tile(args);
  UNROLL for (int side = 0; side < kSides; side++)
    UNROLL for (int panel = 0; panel < kPanels; panel++)
      products[side][panel].each_sum([&](int row, int output, float sum) {
        shared<Shared>().sums[tile.warp][side][row][(tile.team * kPanels + panel) * kPanelRows + output] = sum;
      });
  block_barrier();
  UNROLL for (int i = 0; i < kResults; i++) results[i].store(args, outputs);
}
