#include "codegen/emitters/kernel_analysis.h"

#include "passes/kernel_body.h"

using namespace mlir;

namespace bide {
namespace {

/// Leaves room for the positions past the end that a last block or vector computes.
constexpr int64_t kNarrowLimit = int64_t{1} << 30;

}  // namespace

TypedValue<BufferType> bufferOf(Operation* access) {
  auto load = dyn_cast<LoadOp>(access);
  return load ? load.getBuffer() : cast<StoreOp>(access).getBuffer();
}

KernelAnalysis::KernelAnalysis(KernelOp op)
    : kernel(op), rows(op.getSpace()[0]), columns(op.getSpace()[1]), chunk(static_cast<int64_t>(op.getChunk())) {
  addSymbols(op.getSpace());
  narrowIndices = Ranges().isLess(rows * columns, kNarrowLimit);
  for (Type type : op.getBody()->getArgumentTypes()) {
    if (auto buffer = dyn_cast<BufferType>(type)) narrowIndices &= Ranges().isLess(buffer.getSize(), kNarrowLimit);
  }
  for (Operation& inner : *op.getBody()) visit(&inner);
}

void KernelAnalysis::addSymbols(ExprRange exprs) {
  for (const Expr& expr : exprs) {
    expr.walk([&](const Atom& atom) {
      if (atom.kind == Atom::Kind::Symbol && !llvm::is_contained(symbols, atom.index)) symbols.push_back(atom.index);
    });
  }
}

void KernelAnalysis::visit(Operation* op) {
  Facts facts;
  for (Value operand : op->getOperands()) {
    Facts inner = facts_.lookup(operand);
    facts = {.byRow = facts.byRow || inner.byRow,
             .byColumn = facts.byColumn || inner.byColumn,
             .stage = std::max(facts.stage, inner.stage)};
  }
  addSymbols(indexExprs(op));
  Exprs space{rows, columns};
  for (const Expr& expr : indexExprs(op)) {
    facts.byRow |= expr.uses(0);
    facts.byColumn |= expr.uses(1);
    if (!isa<LoadOp, StoreOp>(op)) narrowIndices &= Ranges(space).isWithin(expr + kNarrowLimit, 2 * kNarrowLimit);
  }
  if (isa<LoadOp, StoreOp>(op) && indexExprs(op)[0].uses(1)) accesses.push_back(op);
  if (auto check = dyn_cast<CheckIndexOp>(op)) {
    hasChecks = true;
    addSymbols(check.getSize());
  } else if (auto reduce = dyn_cast<RowReduceOp>(op)) {
    stages.resize(std::max(stages.size(), facts.stage + 1));
    stages[facts.stage].push_back(reduce);
    facts = {.byRow = true, .byColumn = false, .stage = facts.stage + 1};
  } else if (auto partial = dyn_cast<ColumnReduceOp>(op)) {
    columnReductions.push_back(partial);
  } else if (auto contraction = dyn_cast<ContractOp>(op)) {
    contractions.push_back(contraction);
    facts = {.byRow = true, .byColumn = true};
  } else if (auto projection = dyn_cast<ProjectOp>(op)) {
    projections.push_back(projection);
  } else if (auto store = dyn_cast<StoreOp>(op)) {
    (store.getPerRow() ? rowStores : stores).push_back(store);
    hasIndirectStores |= !store.getIndices().empty();
  }
  if (op->getNumResults() == 1) facts_[op->getResult(0)] = facts;
}

bool KernelAnalysis::isSoftmaxAt(size_t stage) const {
  if (stage + 1 >= stages.size() || stages[stage].size() != 1 || stages[stage + 1].size() != 1) return false;
  RowReduceOp maximum = stages[stage][0];
  RowReduceOp sum = stages[stage + 1][0];
  auto weight = sum.getValue().getDefiningOp<math::ExpOp>();
  auto shifted = weight ? weight.getOperand().getDefiningOp<arith::SubFOp>() : arith::SubFOp();
  return shifted && maximum.getKind() == ReduceKind::Max && sum.getKind() == ReduceKind::Sum &&
         shifted.getLhs() == maximum.getValue() && shifted.getRhs() == maximum;
}

bool KernelAnalysis::isOverwritten(Value buffer) const {
  auto overwritten = kernel->getAttrOfType<DenseI64ArrayAttr>(kOverwrittenAttr);
  int64_t number = cast<BlockArgument>(buffer).getArgNumber();
  return llvm::is_contained(kernel.getTies(), number) ||
         (overwritten && llvm::is_contained(overwritten.asArrayRef(), number));
}

int64_t KernelAnalysis::stepOf(Operation* access, int dim) {
  const Expr& address = indexExprs(access)[0];
  std::array<int64_t, 2> point{0, 0};
  point.at(dim) = 1;
  return address.estimate(point) - address.estimate();
}

}  // namespace bide
