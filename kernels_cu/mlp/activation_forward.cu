// output = activation(a, b). With kQuantizes that goes on to e4m3, by a given scale, and its largest magnitude is kept.
#include "mlp/activation.cuh"
#include "mlp/amax.cuh"

template <class V> DEVICE void store_output(const Args& args, const Offsets& at, const V& output) {
  if constexpr (kQuantizes) {
    const V rounded = multiply_add(output, 0.f, round_to<Format>(output));
    store_amax(args.amax, largest_of(rounded));
    const V scaled = rounded * rough_reciprocal(load_float(args.scale));
    if (at.live) Packet<float8_e4m3fn, kElements>::pack(scaled).store(args.output + at.output / sizeof(Format));
  } else if (at.live) {
    Bits::pack(output).store(args.output + at.output);
  }
}

KERNEL(activation_forward, kThreads, 1) {
  const Offsets at(args);
  wait_for_previous_kernel();
  Values output(0);
  if (at.live) {
    const Values a = load(args.a + at.a), b = kGated ? load(args.b + at.b) : a;
    output = Values::each([&](int i) { return Activation(args, a.at[i], b.at[i]).value; });
  }
  store_output(args, at, output);
}
