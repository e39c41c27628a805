#include "passes/memory_flow.h"

using namespace mlir;

namespace bide {

OpOperand* tiedOperand(Value result) {
  Operation* op = result.getDefiningOp();
  if (op == nullptr) return nullptr;
  unsigned number = cast<OpResult>(result).getResultNumber();
  if (auto scatter = dyn_cast<ScatterOp>(op)) return &scatter.getBaseMutable();
  if (auto kernel = dyn_cast<KernelOp>(op); kernel && kernel.getTies()[number] >= 0) {
    return &op->getOpOperand(kernel.getTies()[number]);
  }
  if (auto call = dyn_cast<CallOp>(op); call && number >= call.getNumNewOutputs()) {
    return &op->getOpOperand(call.getMutated()[number - call.getNumNewOutputs()]);
  }
  return nullptr;
}

DenseMap<Value, BlockArgument> findDestinations(func::FuncOp function) {
  DenseMap<Value, BlockArgument> destinations;
  for (auto [i, result] : llvm::enumerate(function.front().getTerminator()->getOperands())) {
    auto destination = function.getResultAttrOfType<IntegerAttr>(i, kDestinationAttr);
    if (!destination) continue;
    for (Value value = result;
         value && destinations.try_emplace(value, function.getArgument(destination.getInt())).second;) {
      OpOperand* tied = tiedOperand(value);
      value = tied != nullptr ? tied->get() : Value();
    }
  }
  return destinations;
}

bool canOverwrite(KernelOp kernel, Value input, unsigned output) {
  Exprs twice(kernel.getSpace());
  llvm::append_range(twice, kernel.getSpace());
  Ranges ranges(twice);
  auto isSafe = [&](Operation* reader, Operation* writer) {
    auto load = dyn_cast<LoadOp>(reader);
    auto store = dyn_cast<StoreOp>(writer);
    // No barrier keeps such a kernel's store for a row behind the loads of the row's other threads.
    if (store && store.getPerRow() && hasContraction(kernel)) return false;
    if (!load || !store || !load.getIndices().empty() || !store.getIndices().empty()) return false;
    if (load.getAddress() == store.getAddress()) return true;
    Expr read = load.getAddress()[0];
    Expr written = ranges.substitute(store.getAddress()[0], {Expr::dim(2), Expr::dim(3)});
    return ranges.isLess(read, written) || ranges.isLess(written, read);
  };
  for (OpOperand& operand : kernel->getOpOperands()) {
    if (operand.get() != input) continue;
    for (Operation* reader : kernel.getBody()->getArgument(operand.getOperandNumber()).getUsers()) {
      if (!llvm::all_of(kernel.getOutputBuffer(output).getUsers(),
                        [&](Operation* writer) { return isSafe(reader, writer); })) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace bide
