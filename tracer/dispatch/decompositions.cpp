#include "tracer/dispatch/decompositions.h"

#include "tracer/dispatch/decompose_bins.h"
#include "tracer/dispatch/decompose_convolution.h"
#include "tracer/dispatch/decompose_sequences.h"

namespace bide {

Decomposition decompositionOf(const OpInfo& op) {
  if (op.name == "repeat_interleave.Tensor")
    return [](torch::jit::Stack& stack, RunKernel) { return decomposeRepeatInterleave(stack); };
  if (op.name == "bincount") return [](torch::jit::Stack& stack, RunKernel) { return decomposeBincount(stack); };
  if (op.name == "_cudnn_rnn") return decomposeRecurrence;
  if (op.name == "_ctc_loss.Tensor") return decomposeCtcLoss;
  if (op.name == "_ctc_loss_backward.Tensor") return decomposeCtcLossBackward;
  if (op.name == "convolution") return decomposeConvolution;
  return op.name == "convolution_backward" ? decomposeConvolutionBackward : nullptr;
}

}  // namespace bide
