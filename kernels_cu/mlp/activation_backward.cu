// da and db from doutput, and if asked the output once more: fc2's weight gradient needs it, and it was not saved.
#include "mlp/activation.cuh"

KERNEL(activation_backward, kThreads, 1) {
  const Offsets at(args);
  wait_for_previous_kernel();
  if (!at.live) return;
  const Values a = load(args.a + at.a), b = kGated ? load(args.b + at.b) : a;
  const Values doutput = load(args.doutput + at.output);
  Values output, by_a, by_b;
  UNROLL for (int i = 0; i < kElements; i++) {
    const Activation activated(args, a.at[i], b.at[i]);
    output.at[i] = activated.value;
    by_a.at[i] = activated.by_a;
    by_b.at[i] = kGated ? activated.by_b : 0;
  }
  if (args.output) Bits::pack(output).store(args.output + at.output);
  Bits::pack(doutput * by_a).store(args.da + at.gradient);
  if constexpr (kGated) Bits::pack(doutput * by_b).store(args.db + at.gradient);
}
