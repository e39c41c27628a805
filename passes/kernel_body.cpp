#include "passes/kernel_body.h"

#include "llvm/ADT/TypeSwitch.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {

KernelBody::KernelBody(Location location, ExprRange space) : space_(space), builder_(location, location.getContext()) {
  builder_.setInsertionPointToEnd(&block_);
}

BlockArgument KernelBody::addArgument(Type outer) {
  Type type = outer;
  if (!type.isIntOrFloat())
    type = BufferType::get(type.getContext(), getElementTypeOrSelf(type), product(sizesOf(outer)));
  return block_.addArgument(type, builder_.getUnknownLoc());
}

Value KernelBody::input(Value outer) {
  BlockArgument& argument = inputs_[outer];
  if (!argument) argument = addArgument(outer.getType());
  return argument;
}

Value KernelBody::output(Value replaced, Value tied) { return output(replaced.getType(), tied); }

Value KernelBody::output(Type flat, Value tied) {
  if (tied) input(tied);
  outputs_.push_back({.type = flat, .tied = tied, .buffer = addArgument(flat)});
  return outputs_.back().buffer;
}

Value KernelBody::share(Value value) {
  Operation* op = value.getDefiningOp();
  size_t hash =
      OperationEquivalence::computeHash(op, OperationEquivalence::directHashValue,
                                        OperationEquivalence::ignoreHashValue, OperationEquivalence::IgnoreLocations);
  auto& bucket = shared_[hash >> 1];
  for (Operation* earlier : bucket) {
    if (OperationEquivalence::isEquivalentTo(earlier, op, OperationEquivalence::IgnoreLocations)) {
      op->erase();
      return earlier->getResult(0);
    }
  }
  bucket.push_back(op);
  return value;
}

KernelOp KernelBody::finish(OpBuilder& outer, int64_t chunk) {
  eraseDeadOps(block_);
  SmallVector<Value> operands;
  SmallVector<BlockArgument> arguments;
  for (auto [value, argument] : inputs_) {
    if (argument.use_empty() && !llvm::is_contained(llvm::map_range(outputs_, std::mem_fn(&Output::tied)), value))
      continue;
    operands.push_back(value);
    arguments.push_back(argument);
  }
  SmallVector<Type> types;
  SmallVector<int64_t> ties;
  for (const Output& output : outputs_) {
    types.push_back(output.type);
    ties.push_back(output.tied ? llvm::find(operands, output.tied) - operands.begin() : -1);
    arguments.push_back(output.buffer);
  }
  auto kernel = KernelOp::create(outer, builder_.getLoc(), types, space_, operands, ties, DenseI64ArrayAttr(), chunk,
                                 DenseI64ArrayAttr());
  Block& body = kernel.getRegion().emplaceBlock();
  body.getOperations().splice(body.end(), block_.getOperations());
  for (BlockArgument argument : arguments)
    argument.replaceAllUsesWith(body.addArgument(argument.getType(), argument.getLoc()));
  return kernel;
}

Value outerValue(Value argument) {
  auto kernel = cast<KernelOp>(argument.getParentBlock()->getParentOp());
  unsigned number = cast<BlockArgument>(argument).getArgNumber();
  return number < kernel.getNumOperands() ? kernel.getOperand(number)
                                          : kernel.getResult(number - kernel.getNumOperands());
}

ExprRange indexExprs(Operation* op) {
  return llvm::TypeSwitch<Operation*, ExprRange>(op)
      .Case<LoadOp, StoreOp>([](auto access) { return access.getAddress(); })
      .Case<IndexOp, InRangeOp, PhiloxOp>([](auto indexed) { return indexed.getIndex(); })
      .Default(ExprRange());
}

void setIndexExprs(Operation* op, ExprRange exprs) {
  llvm::TypeSwitch<Operation*>(op)
      .Case<LoadOp, StoreOp>([&](auto access) { access.setAddress(exprs); })
      .Case<IndexOp, InRangeOp, PhiloxOp>([&](auto indexed) { indexed.setIndex(exprs); });
}

Exprs moveExprs(Operation* op, Exprs position, ExprRange space) {
  for (size_t i = 0; i < indexOperands(op).size(); ++i) position.push_back(Expr::dim(static_cast<int>(2 + i)));
  return Ranges(space).substitute(indexExprs(op), position);
}

ValueRange indexOperands(Operation* op) {
  return llvm::TypeSwitch<Operation*, ValueRange>(op)
      .Case<LoadOp, StoreOp, IndexOp, InRangeOp, PhiloxOp>([](auto indexed) { return indexed.getIndices(); })
      .Default(ValueRange());
}

}  // namespace bide
