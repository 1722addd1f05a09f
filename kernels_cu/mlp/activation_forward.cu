// output = activation(a, b).
#include "mlp/activation.cuh"

KERNEL(activation_forward, kThreads, 1) {
  const Offsets at(args);
  wait_for_previous_kernel();
  if (!at.live) return;
  const Values a = load(args.a + at.a), b = kGated ? load(args.b + at.b) : a;
  const Values output = Values::each([&](int i) { return Activated(args, a.at[i], b.at[i]).value; });
  Bits::pack(output).store(args.output + at.output);
}
