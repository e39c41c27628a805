// One sweep in program order, so that time grows in step with the graph. Upstream's canonicalizer would iterate,
// and its folders on tensors assume static shapes.
#include "mlir/IR/Matchers.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_SIMPLIFY
#include "passes/passes.h.inc"

void eraseDeadOps(Block& block) {
  for (Operation& op : llvm::make_early_inc_range(llvm::reverse(block))) {
    if (op.use_empty() && op.getNumResults() > 0) op.erase();
  }
}

namespace {

Value splatValue(Value tensor) {
  auto splat = tensor.getDefiningOp<SplatOp>();
  return splat ? splat.getValue() : Value();
}

bool isSplatOne(Value tensor) {
  Value number = splatValue(tensor);
  return number && (matchPattern(number, m_One()) || matchPattern(number, m_OneFloat()));
}

/// f(splat(a), splat(b)) -> splat(f(a, b))
Value foldOnNumbers(ImplicitLocOpBuilder& builder, Operation* op) {
  auto numbers = llvm::map_to_vector(op->getOperands(), [](Value operand) {
    return isa<RankedTensorType>(operand.getType()) ? splatValue(operand) : Value();
  });
  if (llvm::is_contained(numbers, Value())) return {};
  Type type = op->getResult(0).getType();
  Value number = cloneElementwise(builder, op, numbers, getElementTypeOrSelf(type));
  SmallVector<Value> folded;
  // A fold that is out of range would give poison, where eager gives what the hardware does.
  if (!isa<arith::FPToSIOp>(op) && succeeded(builder.tryFold(number.getDefiningOp(), folded)) && !folded.empty()) {
    number = folded[0];
  }
  return SplatOp::create(builder, type, number);
}

/// An equal and simpler value for the result of `op`, or null.
Value simplify(ImplicitLocOpBuilder& builder, Operation* op) {
  if (op->getNumResults() != 1 || !isa<RankedTensorType>(op->getResult(0).getType())) return {};
  Type type = op->getResult(0).getType();
  if (isa<ReindexOp, OverlayOp>(op)) {
    SmallVector<Value> folded;
    if (succeeded(builder.tryFold(op, folded)) && !folded.empty()) return folded[0];
  }
  if (auto reindex = dyn_cast<ReindexOp>(op)) {
    Value number = splatValue(reindex.getSource());
    return number && reindex.getIndices().empty() ? SplatOp::create(builder, type, number) : Value();
  }
  // pack(reindex(memory)) -> memory, if each element is already where it would go.
  if (auto pack = dyn_cast<PackOp>(op)) {
    Value value = pack.getValue();
    if (isInMemory(value) && value.getType() == type) return value;
    auto reindex = value.getDefiningOp<ReindexOp>();
    if (!reindex || !isInMemory(reindex.getSource()) || reindex.getSource().getType() != type) return {};
    auto layout = ViewType::get(op->getContext(), getElementTypeOrSelf(type), sizesOf(value), pack.getStrides(), 0);
    Exprs sizes = sizesOf(value);
    Exprs index = identityIndex(sizes.size());
    for (auto [dim, size] : llvm::zip(index, sizes)) dim = size == 1 ? 0 : dim;
    bool same =
        reindex.getIndices().empty() && Ranges(sizes).substitute(reindex.getIndex()[0], index) == layout.getAddress();
    return same ? reindex.getSource() : Value();
  }
  if (!op->hasTrait<OpTrait::Elementwise>()) return {};
  if (isa<arith::MulFOp, arith::MulIOp, arith::DivFOp>(op) && isSplatOne(op->getOperand(1))) return op->getOperand(0);
  if (auto widened = isa<arith::TruncFOp>(op) ? op->getOperand(0).getDefiningOp<arith::ExtFOp>() : arith::ExtFOp()) {
    if (widened.getIn().getType() == type) return widened.getIn();
  }
  return foldOnNumbers(builder, op);
}

struct SameOperation : DenseMapInfo<Operation*> {
  static unsigned getHashValue(const Operation* op) {
    return OperationEquivalence::computeHash(const_cast<Operation*>(op), OperationEquivalence::directHashValue,
                                             OperationEquivalence::ignoreHashValue,
                                             OperationEquivalence::IgnoreLocations);
  }
  static bool isEqual(const Operation* a, const Operation* b) {
    if (a == b) return true;
    if (a == getEmptyKey() || a == getTombstoneKey() || b == getEmptyKey() || b == getTombstoneKey()) return false;
    return OperationEquivalence::isEquivalentTo(const_cast<Operation*>(a), const_cast<Operation*>(b),
                                                OperationEquivalence::IgnoreLocations);
  }
};

/// Memory that starts out blank is cheaper to make twice than to copy when one user updates it. So is a result.
bool isWorthSharing(Operation* op) {
  auto pack = dyn_cast<PackOp>(op);
  return op->getNumResults() > 0 && op->getNumRegions() == 0 && !isa<UndefOp, CopyOp, AllocOp>(op) &&
         !(pack && (splatValue(pack.getValue()) || llvm::all_of(op->getUsers(), llvm::IsaPred<func::ReturnOp>)));
}

struct Simplify : impl::SimplifyBase<Simplify> {
  void runOnOperation() override {
    if (getOperation().isExternal()) return;
    Block& block = getOperation().front();
    DenseSet<Operation*, SameOperation> seen;
    for (Operation* op = &block.front(); op != nullptr;) {
      Operation* previous = op->getPrevNode();
      ImplicitLocOpBuilder builder(op->getLoc(), op);
      if (Value simpler = simplify(builder, op)) {
        op->getResult(0).replaceAllUsesWith(simpler);
      } else if (Operation* twin = isWorthSharing(op) ? *seen.insert(op).first : op; twin != op) {
        op->replaceAllUsesWith(twin);
      } else {
        op = op->getNextNode();
        continue;
      }
      op->erase();
      // Going back visits the ops that were just made.
      op = previous != nullptr ? previous->getNextNode() : &block.front();
    }
    eraseDeadOps(block);
  }
};

}  // namespace
}  // namespace bide
