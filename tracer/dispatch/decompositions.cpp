#include "tracer/dispatch/decompositions.h"

#include "tracer/dispatch/decompose_bins.h"
#include "tracer/dispatch/decompose_convolution.h"

namespace bide {

Decomposition decompositionOf(const OpInfo& op) {
  if (op.name == "repeat_interleave.Tensor")
    return [](torch::jit::Stack& stack, RunKernel) { return decomposeRepeatInterleave(stack); };
  if (op.name == "convolution") return decomposeConvolution;
  return op.name == "convolution_backward" ? decomposeConvolutionBackward : nullptr;
}

}  // namespace bide
