#include <map>

#include "passes/kernel_body.h"
#include "passes/memory_flow.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_FORMKERNELS
#include "passes/passes.h.inc"

namespace {

/// Computes single elements of tensors inside a kernel, by inlining their recipes down to loads.
class Inliner {
 public:
  explicit Inliner(KernelBody& body) : body_(body), builder_(body.builder()), ranges_(body.space()) {}

  const Ranges& ranges() const { return ranges_; }
  /// The position along an axis of the kernel's space.
  Expr axis(int dim) const { return body_.space()[dim] == 1 ? 0 : Expr::dim(dim); }

  /// tensor[index]. Where `mask` is false the index may be out of range, and the result is meaningless.
  Value element(Value tensor, const Exprs& index, Value mask = {}) {
    if (tensor.getType().isIntOrFloat()) return number(tensor);
    Key key{tensor.getAsOpaquePointer(), mask.getAsOpaquePointer(), index};
    if (auto known = elements_.find(key); known != elements_.end()) return known->second;
    Value result = compute(tensor, index, mask);
    return elements_[key] = result;
  }

  /// `index`, followed by a new dimension for the element of each of `indices`.
  Exprs extend(Exprs index, ValueRange indices, Value mask = {}) {
    Exprs at = index;
    for (Value tensor : indices) {
      Value value = element(tensor, at, mask);
      auto* known = llvm::find(indirect_, value);
      index.push_back(Expr::dim(static_cast<int>(2 + (known - indirect_.begin()))));
      if (known != indirect_.end()) continue;
      indirect_.push_back(value);
      auto check = value.getDefiningOp<CheckIndexOp>();
      ranges_.add(check ? check.getSize()[0] : kUnknownExtent);
    }
    return index;
  }

  /// Renumbers the indirect dimensions that `exprs` use, and returns the values that they stand for.
  SmallVector<Value> bind(Exprs& exprs) const {
    SmallVector<Value> operands;
    Exprs dims = identityIndex(ranges_.extents().size());
    for (auto [i, value] : llvm::enumerate(indirect_)) {
      int dim = static_cast<int>(2 + i);
      if (llvm::none_of(exprs, [&](const Expr& expr) { return expr.uses(dim); })) continue;
      dims[dim] = Expr::dim(static_cast<int>(2 + operands.size()));
      operands.push_back(value);
    }
    if (!operands.empty()) exprs = Ranges(body_.space()).substitute(exprs, dims);
    return operands;
  }

 private:
  static constexpr int64_t kUnknownExtent = int64_t{1} << 31;

  struct Key {
    void* tensor;
    void* mask;
    Exprs index;
    bool operator<(const Key& other) const {
      if (tensor != other.tensor || mask != other.mask)
        return std::tie(tensor, mask) < std::tie(other.tensor, other.mask);
      return std::ranges::lexicographical_compare(index, other.index,
                                                  [](auto& a, auto& b) { return compare(a, b) < 0; });
    }
  };

  Value number(Value outer) {
    Operation* op = outer.getDefiningOp();
    if (op == nullptr) return body_.input(outer);
    if (Value known = numbers_.lookup(outer)) return known;
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) { return number(operand); });
    return numbers_[outer] = body_.share(cloneElementwise(builder_, op, operands, outer.getType()));
  }

  Value compute(Value tensor, const Exprs& index, Value mask) {
    Type type = getElementTypeOrSelf(tensor);
    if (isInMemory(tensor)) {
      Exprs address = index;
      SmallVector<Value> indices = bind(address);
      // An address that is always valid needs no mask, and can share its load with others.
      if (ranges().isWithin(index[0], numelOf(tensor)) && indices.empty()) mask = {};
      return body_.share(LoadOp::create(builder_, type, body_.input(tensor), address, indices, mask));
    }
    Operation* op = tensor.getDefiningOp();
    if (auto splat = dyn_cast<SplatOp>(op)) return number(splat.getValue());
    if (auto reindex = dyn_cast<ReindexOp>(op)) return computeReindex(reindex, index, mask);
    if (auto overlay = dyn_cast<OverlayOp>(op)) return computeOverlay(overlay, index, mask);
    if (isa<IndexOp, PhiloxOp>(op)) {
      Exprs exprs = ranges().substitute(indexExprs(op), index);
      SmallVector<Value> indices = bind(exprs);
      auto philox = dyn_cast<PhiloxOp>(op);
      if (!philox) return body_.share(IndexOp::create(builder_, type, exprs, indices));
      Value seed = number(philox.getSeed());
      return body_.share(PhiloxOp::create(builder_, type, seed, number(philox.getOffset()), exprs, indices));
    }
    if (auto check = dyn_cast<CheckIndexOp>(op)) {
      // The code comes in as an argument, so that the same op in two places can share its kernel.
      Value value = element(check.getValue(), index, mask);
      return body_.share(CheckIndexOp::create(builder_, value, check.getSize(), body_.input(check.getCode()), mask));
    }
    auto operands =
        llvm::map_to_vector(op->getOperands(), [&](Value operand) { return element(operand, index, mask); });
    return body_.share(cloneElementwise(builder_, op, operands, type));
  }

  Value computeReindex(ReindexOp reindex, const Exprs& index, Value mask) {
    Exprs dims = extend(index, reindex.getIndices(), mask);
    Value result = element(reindex.getSource(), ranges().substitute(reindex.getIndex(), dims), mask);
    for (Value tensor : reindex.getIndices()) {
      Value chosen = element(tensor, index, mask);
      if (!chosen.use_empty()) continue;
      // An index into equal elements must still be checked. This use keeps the check, and LLVM drops the use.
      Value always = arith::CmpIOp::create(builder_, arith::CmpIPredicate::eq, chosen, chosen);
      result = arith::SelectOp::create(builder_, always, result, result);
    }
    return result;
  }

  Value both(Value a, Value b) {
    if (!a || !b) return a ? a : b;
    return body_.share(arith::AndIOp::create(builder_, a, b));
  }

  Value computeOverlay(OverlayOp overlay, const Exprs& index, Value mask) {
    Exprs inner = ranges().substitute(overlay.getIndex(), index);
    Value inside;
    for (auto [position, size] : llvm::zip(inner, sizesOf(overlay.getSource()))) {
      if (ranges().isLess(position, 0) || ranges().isNonNegative(position - size)) {
        return element(overlay.getBackground(), index, mask);
      }
      if (ranges().isWithin(position, size)) continue;
      Exprs test{position, size};
      SmallVector<Value> indices = bind(test);
      inside = both(inside, body_.share(InRangeOp::create(builder_, test, indices)));
    }
    Value source = element(overlay.getSource(), inner, both(mask, inside));
    if (!inside) return source;
    Value background = element(overlay.getBackground(), index, mask);
    return body_.share(arith::SelectOp::create(builder_, inside, source, background));
  }

  KernelBody& body_;
  ImplicitLocOpBuilder& builder_;
  Ranges ranges_;
  SmallVector<Value> indirect_;
  std::map<Key, Value> elements_;
  DenseMap<Value, Value> numbers_;
};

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
