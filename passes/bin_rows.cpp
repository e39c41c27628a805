#include "mlir/IR/Matchers.h"
#include "passes/kernel_body.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_BINROWS
#include "passes/passes.h.inc"

namespace {

/// A row's bins must fit in shared memory, with room for several blocks.
constexpr int64_t kMaxBins = 8192;
/// One block has a row to itself.
constexpr int64_t kMaxValuesOfRow = 16384;

/// The one store of a kernel that has no other effect.
StoreOp onlyStore(Operation* op) {
  auto kernel = dyn_cast_if_present<KernelOp>(op);
  if (!kernel || kernel.getNumResults() != 1 || hasContraction(kernel) ||
      !kernel.getBody()->getOps<RowReduceOp>().empty())
    return {};
  auto stores = kernel.getBody()->getOps<StoreOp>();
  return llvm::hasSingleElement(stores) ? *stores.begin() : StoreOp();
}

bool isZeros(Value flat) {
  StoreOp store = onlyStore(flat.getDefiningOp());
  return store && store.getParentOp().getTies()[0] < 0 && !store.getAccumulate() &&
         matchPattern(store.getValue(), m_PosZeroFloat());
}

/// The kernel that does nothing but round these sums, if no other reads them.
KernelOp findRounding(Value sums) {
  StoreOp store = sums.hasOneUse() ? onlyStore(*sums.user_begin()) : StoreOp();
  auto rounded = store ? store.getValue().getDefiningOp<arith::TruncFOp>() : arith::TruncFOp();
  auto load = rounded ? rounded.getIn().getDefiningOp<LoadOp>() : LoadOp();
  if (!load || load.getAddress() != store.getAddress() || !store.getIndices().empty()) return {};
  KernelOp kernel = store.getParentOp();
  bool isWhole =
      kernel.getNumOperands() == 1 && kernel.getTies()[0] < 0 && numelOf(kernel.getResult(0)) == numelOf(sums);
  return isWhole ? kernel : KernelOp();
}

std::optional<int64_t> binsOfRow(KernelOp kernel, StoreOp store) {
  auto check = store.getIndices().size() == 1 ? store.getIndices()[0].getDefiningOp<CheckIndexOp>() : CheckIndexOp();
  if (!check || !store.getAccumulate() || !store.getValue().getType().isF32()) return std::nullopt;
  const Expr& bins = check.getSize()[0];
  ExprRange space = kernel.getSpace();
  bool fits = bins.isConstant() && bins.constantPart() <= kMaxBins && Ranges().isLess(space[1], kMaxValuesOfRow + 1) &&
              store.getAddress()[0] == Expr::dim(0) * bins + Expr::dim(2) &&
              space[0] * bins == numelOf(kernel.getResult(0));
  return fits ? std::optional(bins.constantPart()) : std::nullopt;
}

/// Makes the kernel's result that of `rounding`, if the values that it adds have that dtype.
void absorbRounding(KernelOp kernel, StoreOp store, KernelOp rounding) {
  auto widened = store.getValue().getDefiningOp<arith::ExtFOp>();
  Value rounded = rounding.getResult(0);
  if (!widened || widened.getIn().getType() != getElementTypeOrSelf(rounded)) return;
  store.getValueMutable().assign(widened.getIn());
  kernel.getOutputBuffer(0).setType(rounding.getOutputBuffer(0).getType());
  Value(kernel.getResult(0)).setType(rounded.getType());
  rounded.replaceAllUsesWith(kernel.getResult(0));
  rounding.erase();
  eraseDeadOps(*kernel.getBody());
}

struct BinRows : impl::BinRowsBase<BinRows> {
  void runOnOperation() override {
    if (getOperation().isExternal()) return;
    for (Operation& op : getOperation().front()) {
      StoreOp store = onlyStore(&op);
      if (!store) continue;
      auto kernel = cast<KernelOp>(op);
      int64_t tie = kernel.getTies()[0];
      std::optional<int64_t> bins = binsOfRow(kernel, store);
      if (!bins || tie < 0 || !isZeros(kernel.getOperand(tie)) || !kernel.getBody()->getArgument(tie).use_empty())
        continue;
      kernel.getInputsMutable().erase(tie);
      kernel.getBody()->eraseArgument(tie);
      kernel.setTies(ArrayRef<int64_t>(-1));
      kernel->setAttr(kBinsAttr, Builder(kernel).getI64IntegerAttr(*bins));
      if (KernelOp rounding = findRounding(kernel.getResult(0))) absorbRounding(kernel, store, rounding);
    }
    eraseDeadOps(getOperation().front());
  }
};

}  // namespace
}  // namespace bide
