#include "passes/kernel_copier.h"

#include "mlir/IR/IRMapping.h"
#include "passes/memory_flow.h"

using namespace mlir;

namespace bide {

KernelCopier::KernelCopier(KernelOp kernel, ExprRange space, ExprRange position)
    : kernel_(kernel), position_(position), body_(kernel.getLoc(), space) {}

void KernelCopier::loadInstead(Value inner, Value memory, const Expr& address) {
  copies_[inner] =
      LoadOp::create(body_.builder(), inner.getType(), body_.input(memory), ExprRange(address), ValueRange(), Value());
}

void KernelCopier::copyOutput(OpResult result) {
  OpOperand* tied = tiedOperand(result);
  copyOutput(result, numelOf(result), 0, tied != nullptr ? tied->get() : Value());
}

void KernelCopier::copyOutput(OpResult result, const Expr& elements, int64_t start, Value tied) {
  Value buffer = body_.output(tensorType(elements, getElementTypeOrSelf(result)), tied);
  for (Operation* writer : kernel_.getOutputBuffer(result.getResultNumber()).getUsers()) {
    reducesColumns_ |= isa<ColumnReduceOp>(writer);
    clone(writer, buffer, start);
  }
}

void KernelCopier::storeDensely(Value inner) {
  Value value = copy(inner);
  StoreOp::create(body_.builder(), inner.getLoc(), value,
                  body_.output(tensorType(product(body_.space()), inner.getType())),
                  ExprRange(denseAddress(body_.space())), ValueRange());
}

KernelOp KernelCopier::finish(OpBuilder& outer) {
  return body_.finish(outer, reducesColumns_ ? static_cast<int64_t>(kernel_.getChunk()) : 0);
}

Value KernelCopier::copy(Value inner) {
  if (Value known = copies_.lookup(inner)) return known;
  Operation* op = inner.getDefiningOp();
  if (op == nullptr) return body_.input(outerValue(inner));
  Stretch read;
  if (auto load = dyn_cast<LoadOp>(op)) {
    Value operand = outerValue(load.getBuffer());
    read = redirected_.lookup_or(operand, Stretch{.memory = operand});
  }
  Value copied = clone(op, read.memory ? body_.input(read.memory) : Value(), read.start)->getResult(0);
  return copies_[inner] = copied;
}

Operation* KernelCopier::clone(Operation* op, Value buffer, int64_t start) {
  IRMapping mapping;
  for (Value operand : op->getOperands())
    mapping.map(operand, isa<BufferType>(operand.getType()) ? buffer : copy(operand));
  Operation* cloned = body_.builder().clone(*op, mapping);
  Exprs exprs = moveExprs(op, position_, body_.space());
  if (isa<LoadOp, StoreOp>(op)) exprs[0] = exprs[0] - start;
  setIndexExprs(cloned, exprs);
  return cloned;
}

SetVector<Operation*> opsBehind(Operation* op, function_ref<bool(Value)> known) {
  SetVector<Operation*> ops;
  ops.insert(op);
  for (size_t i = 0; i < ops.size(); ++i) {
    for (Value operand : ops[i]->getOperands()) {
      if (operand.getDefiningOp() != nullptr && !(known && known(operand))) ops.insert(operand.getDefiningOp());
    }
  }
  return ops;
}

bool takesSamples(KernelOp kernel, Value flat) {
  constexpr int64_t kElementsPerSample = 16;
  return !hasContraction(kernel) && llvm::all_of(kernel.getTies(), [](int64_t tie) { return tie < 0; }) &&
         product(kernel.getSpace()).estimate() * kElementsPerSample <= numelOf(flat).estimate();
}

SmallVector<LoadOp> loadsFrom(KernelOp kernel, ArrayRef<Value> operands) {
  return llvm::filter_to_vector(kernel.getBody()->getOps<LoadOp>(), [&](LoadOp load) {
    return llvm::is_contained(operands, outerValue(load.getBuffer()));
  });
}

Expr denseAddress(ExprRange space) {
  return (space[0] == 1 ? 0 : Expr::dim(0) * space[1]) + (space[1] == 1 ? 0 : Expr::dim(1));
}

}  // namespace bide
