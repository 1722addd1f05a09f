// Ends a step of delayed scaling, as Amaxes._advance_by_torch in torch/_mlp/_delayed.py does. A warp takes one slot.
#include "mlp/amax.cuh"

// kSlots, kForwardSlots and kTakesLargest.
#include "variant.cuh"

struct Args {
  char *history, *factors, *scales;  // (length, kSlots), (kSlots,), and one scale in every 16 bytes
  i64 length;
  float limits[2];  // of the forward's slots and of the gradients', with the margin taken off
};

constexpr int kAtOnce = 32;

KERNEL(advance_scales, 256, 1) {
  const int slot = thread_index() / 32, lane = thread_index() % 32;
  wait_for_previous_kernel();
  if (slot >= kSlots) return;

  char* const history = args.history + 4 * slot;
  const float newest = load_float(history);
  float factor = load_float(args.factors + 4 * slot);
  warp_barrier();  // every lane has read both before any is written
  if (newest > 0) {  // or else the step had no such matrix, and the slot stays as it is
    // Each entry moves up by one, and the newest goes last. The first is cleared below.
    float largest = newest;
    for (i64 first = 1; first < args.length; first += 32 * kAtOnce) {
      float entries[kAtOnce];
      UNROLL for (int k = 0; k < kAtOnce; k++) {
        const i64 at = first + 32 * k + lane;
        entries[k] = at < args.length ? load_float(history + 4 * kSlots * at) : 0;
      }
      warp_barrier();
      UNROLL for (int k = 0; k < kAtOnce; k++) {
        const i64 at = first + 32 * k + lane;
        largest = larger(largest, entries[k]);
        if (at < args.length) store_float(history, kSlots * (at - 1), entries[k]);
      }
    }
    warp_barrier();
    if (lane == 0) store_float(history, kSlots * (args.length - 1), newest);
    const float amax = kTakesLargest ? largest_in_lanes(largest) : newest;
    factor = multiply(divide(1.f, amax), slot < kForwardSlots ? args.limits[0] : args.limits[1]);
    factor = smaller(larger(factor, 0x1p-126f), 0x1p126f);
  }
  if (lane > 0) return;
  store_float(history, 0, 0);
  store_float(args.factors, slot, factor);
  store_float(args.scales, 4 * slot, divide(1.f, factor));
}
