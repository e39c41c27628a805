#include "tracer/dispatch/probe_policy.h"

namespace bide {
namespace {

/// One network has fewer shapes of convolution than this. Past it, the sizes of its inputs are changing.
constexpr int kShapesOfNetwork = 64;
/// A probe of operands this small costs less than a flush.
constexpr int64_t kFewElements = 1 << 18;

}  // namespace

bool needsProbe(const OpCall& call, const ProbeContext& context) {
  // A bad index would end the CUDA context.
  if (call.op.random || (call.op.indexes && call.device.is_cuda())) return true;
  // The plan that cuDNN makes must be on the thread that will need it, unless the shapes do not come again.
  if (call.op.convolves && call.device.is_cuda() && context.timesLearned < kShapesOfNetwork) return true;
  // A cut would store all that autograd has saved, and the first step would need as much memory as eager's.
  if (call.device.is_cuda() && (context.isInTrainingStep || call.buildsAutogradGraph())) return true;
  // The ops that follow would find their operands ready and run eagerly, so each step would teach only one of them.
  if (std::ranges::all_of(call.operands, [](const at::Tensor* operand) { return operand->dim() == 0; })) return true;
  // Only its sizes are new. A real run would cut the graph, in every step of a loop whose sizes keep changing.
  int64_t elements = 0;
  for (const at::Tensor* operand : call.operands) elements += operand->numel();
  if (elements <= kFewElements) return context.timesLearned >= 1;
  return context.timesLearned >= 2 && context.hasPendingOps && !call.op.convolves;
}

}  // namespace bide
