#include "passes/inliner.h"

using namespace mlir;

namespace bide {
namespace {

constexpr int64_t kUnknownExtent = int64_t{1} << 31;

}  // namespace

bool Inliner::Key::operator<(const Key& other) const {
  if (tensor != other.tensor || mask != other.mask) return std::tie(tensor, mask) < std::tie(other.tensor, other.mask);
  return std::ranges::lexicographical_compare(index, other.index, [](auto& a, auto& b) { return compare(a, b) < 0; });
}

Value Inliner::element(Value tensor, const Exprs& index, Value mask) {
  if (tensor.getType().isIntOrFloat()) return number(tensor);
  Key key{tensor.getAsOpaquePointer(), mask.getAsOpaquePointer(), index};
  if (auto known = elements_.find(key); known != elements_.end()) return known->second;
  Value result = compute(tensor, index, mask);
  return elements_[key] = result;
}

Exprs Inliner::extend(Exprs index, ValueRange indices, Value mask) {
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

SmallVector<Value> Inliner::bind(Exprs& exprs) const {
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

Value Inliner::number(Value outer) {
  Operation* op = outer.getDefiningOp();
  if (op == nullptr) return body_.input(outer);
  if (Value known = numbers_.lookup(outer)) return known;
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) { return number(operand); });
  return numbers_[outer] = body_.share(cloneElementwise(builder_, op, operands, outer.getType()));
}

Value Inliner::compute(Value tensor, const Exprs& index, Value mask) {
  Type type = getElementTypeOrSelf(tensor);
  if (isInMemory(tensor)) {
    Exprs address = index;
    SmallVector<Value> indices = bind(address);
    // An address that is always valid needs no mask, and can share its load with others.
    if (ranges().isWithin(index[0], numelOf(tensor)) && indices.empty()) mask = {};
    return body_.share(LoadOp::create(builder_, type, body_.input(tensor), address, indices, mask));
  }
  if (PackOp pack = findPack_ ? findPack_(tensor) : PackOp())
    return element(pack, {ranges().substitute(dot(identityIndex(index.size()), pack.getStrides()), index)}, mask);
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
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) { return element(operand, index, mask); });
  return body_.share(cloneElementwise(builder_, op, operands, type));
}

Value Inliner::computeReindex(ReindexOp reindex, const Exprs& index, Value mask) {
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

Value Inliner::both(Value a, Value b) {
  if (!a || !b) return a ? a : b;
  return body_.share(arith::AndIOp::create(builder_, a, b));
}

Value Inliner::computeOverlay(OverlayOp overlay, const Exprs& index, Value mask) {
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

}  // namespace bide
