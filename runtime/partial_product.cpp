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

c10::DataPtr runPartialProduct(const Plan::Call& call, const Program::Node& node, Tensors operands,
                               std::span<void* const> addresses, std::span<const int64_t> symbols,
                               const std::optional<gpu::Queue>& queue) {
  c10::DataPtr result;
  bool adds = call.results.empty();
  if (!adds) {
    const compiler::View& view = call.results[0];
    Layout layout{.dtype = toTorchType(view.dtype), .sizes = {operands[0].size(0), operands[1].size(1)}};
    for (const compiler::Size& stride : view.strides) layout.strides.push_back(stride.evaluate(symbols));
    int64_t bytes = layout.numel() * layout.itemSize();
    result = allocate(operands[0].device(), bytes);
    operands.push_back(tensorOver(result.get(), bytes, operands[0].device(), layout, 0));
  }
  at::Tensor& sum = operands[2];
  const GlobalOpState& globalState = node.op->globalState;
  // No setting asks for more than a sum in float32 of narrower operands.
  bool isPlain = node.isMatmul || sum.dtype() != operands[0].dtype();
  if (queue && isPlain && runMatmulInto(sum.mutable_data_ptr(), call, globalState, addresses, symbols, *queue))
    return result;
  GlobalOpStateGuard settings(globalState);
  at::addmm_out(sum, sum, operands[0].to(sum.dtype()), operands[1].to(sum.dtype()), /*beta=*/adds ? 1 : 0);
  settings.confirm();
  return result;
}

}  // namespace bide
