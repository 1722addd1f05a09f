// An activation's backward straight to FP8, by scales that are known beforehand: the bits of activation_backward and
// then quantize. It writes the gradient of fc1's output by rows; with kByColumns that transposed too; with kOutput the
// activation's output, transposed, in e4m3; and with kSums the gradient's sums over each 64 rows, for fc1's bias.
#include "mlp/amax.cuh"
#include "mlp/curves.cuh"
#include "mlp/square.cuh"

struct Args {
  char *hidden, *doutput, *scale, *output_scale, *by_rows, *by_columns, *output, *sums, *amax;
  i64 rows, cols;  // the output's
  float alpha, limit, linear_offset;
};

constexpr int kHalves = kGated ? 2 : 1;
constexpr int kRowsAtOnce = 8 / sizeof(Format);  // whose loads fit the registers
using Bits = Packet<Format, 8>;

template <class F> DEVICE void store_transposed(Packet<F, 8> (&rows)[8], char* to, i64 pitch) {
  // Swaps single bytes, then pairs, across the diagonal of each 4 x 4. The stores swap the words.
  UNROLL for (int step = 1; step < 4; step *= 2)
    UNROLL for (int r = 0; r < 8; r++)
      UNROLL for (int w = 0; w < 2; w++) {
        if (r & step) continue;
        const u32 low = step == 1 ? 0x00ff00ff : 0x0000ffff, upper = rows[r].words[w], lower = rows[r + step].words[w];
        rows[r].words[w] = (upper & low) | (lower << 8 * step & ~low);
        rows[r + step].words[w] = (upper >> 8 * step & low) | (lower & ~low);
      }
  UNROLL for (int c = 0; c < 8; c++)
    Packet<F, 8>::each([&](int w) { return rows[4 * w + c % 4].words[c / 4]; }).store(to + c * pitch);
}

KERNEL(quantized_backward, 256, 2) {
  const Square at(args.rows, args.cols);
  const i64 width = kHalves * args.cols;
  wait_for_previous_kernel();
  const float factor = rough_reciprocal(load_float(args.scale)), output_factor = rough_reciprocal(load_float(args.output_scale));

  Packet<float8_e4m3fn, 8> outputs[8];
  Packet<Fp8, 8> gradients[kHalves][8];
  Eight sums[kHalves] = {};
  float largest = 0;
  UNROLL for (int first = 0; first < 8; first += kRowsAtOnce) {
    Bits hidden[kRowsAtOnce][kHalves] = {}, doutput[kRowsAtOnce] = {};
    UNROLL for (int r = 0; r < kRowsAtOnce; r++) {
      if (!at.is_live(first + r)) continue;
      const i64 row = at.row + first + r;
      UNROLL for (int h = 0; h < kHalves; h++)
        hidden[r][h] = Bits::load(args.hidden + (row * width + h * args.cols + at.col) * sizeof(Format));
      doutput[r] = Bits::load(args.doutput + (row * args.cols + at.col) * sizeof(Format));
    }
    UNROLL for (int r = 0; r < kRowsAtOnce; r++) {
      const Eight a = hidden[r][0].unpack<float>(), b = hidden[r][kHalves - 1].unpack<float>();
      Eight output, slopes[kHalves];
      UNROLL for (int i = 0; i < 8; i++) {
        const Activation activated(args, a.at[i], b.at[i]);
        output.at[i] = activated.value;
        UNROLL for (int h = 0; h < kHalves; h++) slopes[h].at[i] = h ? activated.by_b : activated.by_a;
      }
      outputs[first + r] = Packet<float8_e4m3fn, 8>::pack(finite_or_nan(round_to<Format>(output)) * output_factor);
      UNROLL for (int h = 0; h < kHalves; h++) {
        const Eight rounded = round_to<Format>(doutput[r].unpack<float>() * slopes[h]), gradient = finite_or_nan(rounded);
        sums[h] = sums[h] + rounded;
        largest = larger(largest, largest_of(gradient));
        gradients[h][first + r] = Packet<Fp8, 8>::pack(gradient * factor);
        if (at.is_live(first + r)) gradients[h][first + r].store(args.by_rows + (at.row + first + r) * width + h * args.cols + at.col);
      }
    }
  }

  store_amax(args.amax, largest);
  if (kOutput && at.is_live(0)) store_transposed(outputs, args.output + at.col * args.rows + at.row, args.rows);
  UNROLL for (int h = 0; h < kHalves; h++) {
    const i64 col = h * args.cols + at.col;
    if (kByColumns && at.is_live(0)) store_transposed(gradients[h], args.by_columns + col * args.rows + at.row, args.rows);
    if constexpr (kSums) {
      UNROLL for (int mask = 4; mask < 32; mask *= 2)
        sums[h] = sums[h] + Eight::each([&](int i) { return shuffle_xor(sums[h].at[i], mask); });
      if (at.lane < 4 && at.is_live(0)) Packet<float, 8>::pack(sums[h]).store(args.sums + 4 * (at.row / 64 * width + col));
    }
  }
}
