#include "passes/inliner.h"
#include "passes/memory_flow.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_FORMKERNELS
#include "passes/passes.h.inc"

namespace {

KernelOp formKernel(OpBuilder& outer, PackOp pack) {
  auto reduce = pack.getValue().getDefiningOp<ReduceOp>();
  KernelBody body(pack.getValue().getLoc(), reduce ? sizesOf(reduce.getSource()) : Exprs{1, numelOf(pack)});
  Inliner inliner(body);
  Value value;
  if (reduce) {
    value = inliner.element(reduce.getSource(), {inliner.axis(0), inliner.axis(1)});
    value = RowReduceOp::create(body.builder(), reduce.getKind(), value);
  } else {
    Exprs index = inliner.ranges().delinearize(inliner.axis(1), sizesOf(pack.getValue()), pack.getStrides());
    value = inliner.element(pack.getValue(), index);
  }
  StoreOp::create(body.builder(), value, body.output(pack), ExprRange(inliner.axis(reduce ? 0 : 1)), ValueRange(),
                  /*per_row=*/static_cast<bool>(reduce));
  return body.finish(outer, 0);
}

KernelOp formKernel(OpBuilder& outer, PartialReduceOp reduce) {
  KernelBody body(reduce.getLoc(), sizesOf(reduce.getSource()));
  Inliner inliner(body);
  Value value = inliner.element(reduce.getSource(), {inliner.axis(0), inliner.axis(1)});
  ColumnReduceOp::create(body.builder(), reduce.getKind(), value, body.output(reduce));
  return body.finish(outer, static_cast<int64_t>(reduce.getChunk()));
}

/// Dense strides for walking a scatter. With indices, the order is eager's, which decides among duplicates.
Exprs walkingStrides(ScatterOp scatter) {
  Exprs sizes = sizesOf(scatter.getValue());
  SmallVector<int> order = llvm::to_vector(llvm::seq<int>(static_cast<int>(sizes.size())));
  auto stride = [&](int dim) { return scatter.getAddress()[0].strideOf(dim).value_or(0).estimate(); };
  if (scatter.getIndices().empty()) llvm::stable_sort(order, [&](int a, int b) { return stride(a) > stride(b); });
  Exprs strides(sizes.size());
  Expr next = 1;
  for (int dim : llvm::reverse(order)) strides[dim] = std::exchange(next, next * sizes[dim]);
  return strides;
}

KernelOp formKernel(OpBuilder& outer, ScatterOp scatter) {
  Exprs sizes = sizesOf(scatter.getValue());
  KernelBody body(scatter.getLoc(), {1, product(sizes)});
  Inliner inliner(body);
  Exprs index = inliner.ranges().delinearize(inliner.axis(1), sizes, walkingStrides(scatter));
  Value value = inliner.element(scatter.getValue(), index);
  Exprs dims = inliner.extend(index, scatter.getIndices());
  Exprs address = inliner.ranges().substitute(scatter.getAddress(), dims);
  SmallVector<Value> indices = inliner.bind(address);
  StoreOp::create(body.builder(), value, body.output(scatter, scatter.getBase()), address, indices, /*per_row=*/false,
                  scatter.getAccumulate(), scatter.getGreatest());
  return body.finish(outer, 0);
}

void replace(Operation* op, KernelOp kernel) {
  op->replaceAllUsesWith(kernel);
  op->erase();
}

/// A scatter that reads what it overwrites first stores its values, which is cheaper than copying its whole base.
KernelOp formKernelInPlace(OpBuilder& outer, ScatterOp scatter) {
  KernelOp kernel = formKernel(outer, scatter);
  if (canOverwrite(kernel, scatter.getBase(), 0)) return kernel;
  kernel.erase();
  Value value = scatter.getValue();
  Exprs strides = contiguousStrides(sizesOf(value));
  auto pack =
      PackOp::create(outer, value.getLoc(), tensorType(numelOf(value), getElementTypeOrSelf(value)), value, strides);
  scatter.getValueMutable().assign(ReindexOp::create(outer, value.getLoc(), value.getType(), pack,
                                                     ExprRange(dot(identityIndex(strides.size()), strides)),
                                                     ValueRange()));
  replace(pack, formKernel(outer, pack));
  return formKernel(outer, scatter);
}

/// What the passes before this one guarantee.
LogicalResult checkReady(Operation* op) {
  if (isa<RunOp, AtenOp, ExtractOp, InsertOp>(op)) return op->emitOpError("must be lowered before kernels are formed");
  auto reduce = dyn_cast<ReduceOp>(op);
  if (!reduce || (reduce.getSource().getType().getRank() == 2 && reduce.getDims() == ArrayRef<int64_t>{1} &&
                  llvm::all_of(op->getUsers(), llvm::IsaPred<PackOp>))) {
    return success();
  }
  return op->emitOpError("must be shaped and materialized before kernels are formed");
}

struct FormKernels : impl::FormKernelsBase<FormKernels> {
  void runOnOperation() override {
    if (getOperation().isExternal()) return;
    Block& block = getOperation().front();
    for (Operation& op : llvm::make_early_inc_range(block)) {
      if (failed(checkReady(&op))) return signalPassFailure();
      OpBuilder outer(&op);
      if (auto pack = dyn_cast<PackOp>(op)) {
        replace(pack, formKernel(outer, pack));
      } else if (auto reduce = dyn_cast<PartialReduceOp>(op)) {
        replace(reduce, formKernel(outer, reduce));
      } else if (auto scatter = dyn_cast<ScatterOp>(op)) {
        replace(scatter, formKernelInPlace(outer, scatter));
      }
    }
    eraseDeadOps(block);
  }
};

}  // namespace
}  // namespace bide
