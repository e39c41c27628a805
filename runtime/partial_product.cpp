#include "runtime/partial_product.h"

#include <ATen/ops/addmm.h>

#include "runtime/base/memory.h"
#include "runtime/cuda/cublaslt.h"

namespace bide {

using compiler::Plan;

bool isPartialProduct(const Plan::Call& call, const EagerOp& op) {
  bool differs = call.results.empty() || (call.operands.size() == 2 && call.results[0].dtype != call.operands[0].dtype);
  return differs && op.handle.operator_name().name == "aten::mm" && op.handle.operator_name().overload_name.empty();
}

Memories runPartialProduct(const Frame& frame, const Plan::Call& call, const std::optional<gpu::Queue>& queue) {
  const GlobalOpState& globalState = frame.opOf(call).globalState;
  c10::Device device = frame.program->device;
  Tensors operands = frame.operandsOf(call);
  Memories results;
  bool adds = call.results.empty();
  if (!adds) {
    const compiler::View& view = call.results[0];
    Layout layout{.dtype = toTorchType(view.dtype), .sizes = {operands[0].size(0), operands[1].size(1)}};
    for (const compiler::Size& stride : view.strides) layout.strides.push_back(stride.evaluate(frame.symbols));
    results.push_back(allocate(device, frame.bytesOf(view.buffer)));
    operands.push_back(tensorOver(results[0].get(), frame.bytesOf(view.buffer), device, layout, 0));
  }
  at::Tensor& sum = operands[2];
  // No setting asks for more than a sum in float32 of narrower operands.
  bool isPlain = frame.program->nodes[call.node].isMatmul || sum.dtype() != operands[0].dtype();
  if (queue && isPlain &&
      runMatmulInto(sum.mutable_data_ptr(), call, globalState, frame.addresses, frame.symbols, *queue))
    return results;
  GlobalOpStateGuard settings(globalState);
  at::addmm_out(sum, sum, operands[0].to(sum.dtype()), operands[1].to(sum.dtype()), /*beta=*/adds ? 1 : 0);
  return results;
}

}  // namespace bide
