// On a GPU, eager adds a convolution's bias, and sums its gradient, in passes of their own. Recorded as such, they
// fuse. And a depthwise convolution's input gradient is itself such a convolution, whose kernels are twice as fast.
// A few others are matmuls.
#pragma once

#include "tracer/ops/op_meta.h"

namespace bide {

/// Both make the call by way of `record`, and return false if there is nothing to decompose.
bool decomposeConvolution(torch::jit::Stack& stack, RunKernel record);
bool decomposeConvolutionBackward(torch::jit::Stack& stack, RunKernel record);

}  // namespace bide
