#include "mlir/IR/IRMapping.h"
#include "passes/kernel_body.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_REPEATNORMS
#include "passes/passes.h.inc"

namespace {

constexpr int64_t kMaxRows = 8;
constexpr size_t kMaxOperations = 32;
/// Beside products that are larger in all, a launch is too little to gain.
constexpr int64_t kMaxPositions = 64 << 20;

/// The store of a kernel that computes a few rows with reductions along them, and does nothing else.
StoreOp storeOfNorm(KernelOp kernel) {
  Block& body = *kernel.getBody();
  ExprRange space = kernel.getSpace();
  if (kernel.getNumResults() != 1 || kernel.getTies()[0] >= 0 || body.getOps<RowReduceOp>().empty() ||
      !Ranges().isLess(space[0], kMaxRows + 1) || body.getOperations().size() > kMaxOperations ||
      !llvm::hasSingleElement(body.getOps<StoreOp>()) || llvm::any_of(body, [](Operation& op) {
        return isa<ContractOp, CheckIndexOp>(op) || !indexOperands(&op).empty();
      }))
    return {};
  StoreOp store = *body.getOps<StoreOp>().begin();
  return store.getAddress()[0] == (space[0] == 1 ? 0 : Expr::dim(0) * space[1]) + Expr::dim(1) ? store : StoreOp();
}

/// The row of the norm that a kernel reads at its row d0, if that is all that it reads of it.
std::optional<Expr> rowRead(OpOperand& use, const Expr& columns) {
  auto reader = dyn_cast<KernelOp>(use.getOwner());
  if (!reader || reader.getSpace()[1] != columns || reader.getChunk() != 0 || hasContraction(reader) ||
      reader.getBody()->getOps<RowReduceOp>().empty() ||
      llvm::any_of(reader.getTies(), [](int64_t tie) { return tie >= 0; }))
    return std::nullopt;
  BlockArgument buffer = reader.getBody()->getArgument(use.getOperandNumber());
  auto load = buffer.hasOneUse() ? dyn_cast<LoadOp>(*buffer.user_begin()) : LoadOp();
  if (!load || load.getMask() || !load.getIndices().empty()) return std::nullopt;
  std::optional<Expr> row = (load.getAddress()[0] - Expr::dim(1)).exactDiv(columns);
  return row && !row->uses(1) ? row : std::nullopt;
}

void repeatIn(OpOperand& use, StoreOp store, const Expr& row) {
  auto reader = cast<KernelOp>(use.getOwner());
  KernelOp norm = store.getParentOp();
  Block& body = *reader.getBody();
  unsigned number = use.getOperandNumber();
  Operation* load = *body.getArgument(number).user_begin();
  IRMapping mapping;
  for (auto [input, argument] : llvm::zip(norm.getInputs(), norm.getBody()->getArguments())) {
    mapping.map(argument, body.insertArgument(reader.getNumOperands(), argument.getType(), argument.getLoc()));
    reader.getInputsMutable().append(input);
  }
  OpBuilder builder(load);
  for (Operation& op : *norm.getBody()) {
    if (&op == store) continue;
    setIndexExprs(builder.clone(op, mapping),
                  Ranges(reader.getSpace()).substitute(indexExprs(&op), {row, Expr::dim(1)}));
  }
  load->getResult(0).replaceAllUsesWith(mapping.lookup(store.getValue()));
  load->erase();
  body.eraseArgument(number);
  reader.getInputsMutable().erase(number);
}

struct RepeatNorms : impl::RepeatNormsBase<RepeatNorms> {
  void runOnOperation() override {
    if (getOperation().isExternal()) return;
    for (KernelOp norm : llvm::make_early_inc_range(getOperation().getOps<KernelOp>())) {
      StoreOp store = storeOfNorm(norm);
      if (!store) continue;
      const Expr& columns = norm.getSpace()[1];
      int64_t positions = 0;
      bool fits = llvm::all_of(norm->getUses(), [&](OpOperand& use) {
        if (!rowRead(use, columns)) return false;
        positions += product(cast<KernelOp>(use.getOwner()).getSpace()).estimate();
        return true;
      });
      if (!fits || positions > kMaxPositions) continue;
      while (!norm->use_empty()) repeatIn(*norm->use_begin(), store, rowRead(*norm->use_begin(), columns).value());
      norm.erase();
    }
  }
};

}  // namespace
}  // namespace bide
