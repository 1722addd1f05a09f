// The activation that a kernel of this folder is compiled for.
#include "device/curves.cuh"

// Format, Acc, kCurve, kGated, kStepwise, and the kernel's own constants.
#include "variant.cuh"

using Activation = Activated<Format, Acc, kCurve, kGated, kStepwise>;
