#include "passes/layout_analysis.h"

using namespace mlir;

namespace bide {

LayoutAnalysis::Layout LayoutAnalysis::layoutOf(Value value) const {
  if (isInMemory(value)) return {.strides = {1}, .weight = {numelOf(value).estimate(), births_.lookup(value)}};
  return layouts_.lookup_or(value, Layout{.strides = SmallVector<int64_t, 4>(sizesOf(value).size(), 0)});
}

/// Steps once along each dimension of `result`, and sees how far that moves in `source`.
LayoutAnalysis::Layout LayoutAnalysis::through(Value source, ExprRange index, Value result) const {
  Layout from = layoutOf(source);
  Exprs sizes = sizesOf(result);
  SmallVector<int64_t> point(sizes.size(), 0);
  auto address = [&] {
    int64_t sum = 0;
    for (auto [expr, stride] : llvm::zip(index, from.strides)) sum += expr.estimate(point) * stride;
    return sum;
  };
  int64_t origin = address();
  int64_t elements = 1;
  Layout layout;
  for (auto [dim, size] : llvm::enumerate(sizes)) {
    point[dim] = 1;
    layout.strides.push_back(size == 1 ? 0 : std::abs(address() - origin));
    point[dim] = 0;
    if (layout.strides.back() != 0) elements *= size.estimate();
  }
  layout.weight = {std::min(from.weight.elements, elements), from.weight.birth};
  return layout;
}

void LayoutAnalysis::visit(Operation* op) {
  ++clock_;
  if (op->hasTrait<InMemory>()) {
    for (Value result : op->getResults()) births_.try_emplace(result, clock_);
    return;
  }
  if (op->getNumResults() != 1 || !isa<RankedTensorType>(op->getResult(0).getType())) return;
  Value result = op->getResult(0);
  Layout best = layoutOf(result);
  auto consider = [&](Layout layout) {
    if (layout.weight.elements > 0 && layout.weight > best.weight) best = std::move(layout);
  };
  if (isa<ReindexOp, OverlayOp>(op)) {
    auto reindex = dyn_cast<ReindexOp>(op);
    consider(through(op->getOperand(0), reindex ? reindex.getIndex() : cast<OverlayOp>(op).getIndex(), result));
    for (Value operand : op->getOperands().drop_front()) consider(layoutOf(operand));
  } else if (auto reduce = dyn_cast<ReduceOp>(op)) {
    for (auto [stride, dense] : llvm::zip(best.strides, contiguousStrides(sizesOf(result)))) stride = dense.estimate();
    best.weight = {numelOf(result).estimate(), clock_};
  } else if (isElementwise(op)) {
    for (Value operand : op->getOperands()) {
      if (isa<RankedTensorType>(operand.getType())) consider(layoutOf(operand));
    }
  }
  // Eager's own layout, where the value must be stored in it, beats any guess.
  for (Operation* user : result.getUsers()) {
    if (auto pack = dyn_cast<PackOp>(user)) {
      for (auto [stride, given] : llvm::zip(best.strides, pack.getStrides())) stride = given.estimate();
      best.weight = {numelOf(result).estimate(), clock_};
    }
  }
  layouts_[result] = std::move(best);
}

/// A value that reads no memory, such as a random mask, lies best like the data that it is combined with.
LayoutAnalysis::Layout LayoutAnalysis::ownOrNeighbours(Value value) const {
  constexpr size_t kMaxTried = 8;
  Layout best = layoutOf(value);
  SmallVector<Value> derived{value};
  for (size_t i = 0; i < std::min(derived.size(), kMaxTried) && best.weight.elements == 0; ++i) {
    for (Operation* user : llvm::make_filter_range(derived[i].getUsers(), isElementwise)) {
      derived.push_back(user->getResult(0));
      for (Value operand : user->getOperands()) {
        if (isa<RankedTensorType>(operand.getType()) && layoutOf(operand).weight.elements > best.weight.elements)
          best = layoutOf(operand);
      }
    }
  }
  return best;
}

SmallVector<int64_t> LayoutAnalysis::order(Value value) const {
  Layout layout = ownOrNeighbours(value);
  Exprs sizes = sizesOf(value);
  SmallVector<int64_t> order = llvm::to_vector(llvm::seq<int64_t>(static_cast<int64_t>(sizes.size())));
  // Dimensions that say nothing about memory keep their places.
  auto informative = [&](int64_t dim) { return layout.strides[dim] != 0 && sizes[dim] != 1; };
  SmallVector<int64_t> sorted = llvm::filter_to_vector(order, informative);
  llvm::stable_sort(sorted, [&](int64_t a, int64_t b) { return layout.strides[a] > layout.strides[b]; });
  const auto* next = sorted.begin();
  for (int64_t& dim : order) {
    if (informative(dim)) dim = *next++;
  }
  return order;
}

Exprs LayoutAnalysis::denseStrides(Value value) const {
  Exprs sizes = sizesOf(value);
  Exprs strides(sizes.size());
  Expr stride = 1;
  SmallVector<int64_t> dims = order(value);
  for (int64_t dim : llvm::reverse(dims)) {
    strides[dim] = stride;
    stride *= sizes[dim];
  }
  return strides;
}

bool normalizesInOneKernel(const Expr& columns, const Expr& length) {
  constexpr int64_t kSmallElements = 1 << 21;
  constexpr int64_t kLongest = 2048;
  // The threads of such a column hold it in registers, so that it is read once.
  constexpr int64_t kShort = 64;
  return length.estimate() <= ((columns * length).estimate() <= kSmallElements ? kLongest : kShort);
}

}  // namespace bide
