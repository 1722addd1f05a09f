// An activation in which a thread takes one vector. Its constants are kCols (of the output), kElements and kQuantizes.
#include "mlp/curves.cuh"

struct Args {
  char *a, *b, *output, *doutput, *da, *db, *scale, *amax;
  i64 rows, a_pitch, b_pitch, gradient_pitch;  // in bytes, from one row to the next
  Acc alpha, limit, linear_offset;
};

constexpr int kThreads = 256;
using Values = Vector<Acc, kElements>;
using Bits = Packet<Format, kElements>;

// Byte offsets of a thread's vector.
struct Offsets {
  bool live;
  i64 output, a, b, gradient;

  DEVICE explicit Offsets(const Args& args) {
    const u64 element = (u64(block_index()) * kThreads + thread_index()) * kElements, row = element / kCols;
    live = row < u64(args.rows);
    output = element * sizeof(Format);
    const i64 in_row = (element - row * kCols) * sizeof(Format);
    a = row * args.a_pitch + in_row;
    b = row * args.b_pitch + in_row;
    gradient = row * args.gradient_pitch + in_row;
  }
};

DEVICE Values load(const char* address) { return Bits::load(address).unpack<Acc>(); }
