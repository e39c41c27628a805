#include "passes/products.h"

using namespace mlir;

namespace bide {
namespace {

Matrices asBatch(Value flat, ViewType view) {
  Exprs sizes(view.getSizes());
  Exprs strides(view.getStrides());
  if (sizes.size() == 2) {
    sizes.insert(sizes.begin(), 1);
    strides.insert(strides.begin(), 0);
  }
  if (sizes[0] == 1) strides[0] = 0;
  return {flat, ViewType::get(view.getContext(), view.getDtype(), sizes, strides, view.getOffset())};
}

}  // namespace

bool Matrices::hasAlignedRows() const {
  int64_t unit = 16 / bytesPerElement(layout.getDtype());
  auto isAligned = [&](int64_t elements) { return elements % unit == 0; };
  return layout.stride(2) == 1 && layout.stride(1) >= layout.size(2) &&
         llvm::all_of(std::array{layout.size(2), layout.stride(1), layout.stride(0), layout.offset()}, isAligned);
}

bool Matrices::isDense() const {
  return numelOf(flat) == product(layout.getSizes()) && layout.offset() == 0 && layout.stride(2) == 1 &&
         layout.stride(1) == layout.size(2) &&
         (layout.size(0) == 1 || layout.stride(0) == layout.size(1) * layout.size(2));
}

std::optional<Product> Product::of(Operation* op) {
  auto call = dyn_cast<CallOp>(op);
  if (!call || !call.getProduct() || call.getNumResults() != 1 || !call.getMutated().empty()) return std::nullopt;
  auto views = llvm::map_to_vector(call.getLayouts().getAsValueRange<TypeAttr>(), llvm::CastTo<ViewType>);
  SmallVector<Value> flats = call.getViewed();
  if (views.size() != 3 && views.size() != 4) return std::nullopt;
  for (auto [view, flat] : llvm::zip(views, flats)) {
    if (!view.isConstant() || product(view.getSizes()) == 0 || view.getDtype() != views.back().getDtype() ||
        view.getDtype() != getElementTypeOrSelf(flat))
      return std::nullopt;
  }
  size_t rank = views.back().getSizes().size();
  if ((rank != 2 && rank != 3) || views.end()[-2].getSizes().size() != rank ||
      views.end()[-3].getSizes().size() != rank || !asBatch(flats.back(), views.back()).isDense())
    return std::nullopt;
  Product found{.call = call,
                .lhs = asBatch(flats.end()[-3], views.end()[-3]),
                .rhs = asBatch(flats.end()[-2], views.end()[-2]),
                .result = flats.back()};
  if (views.size() == 3) return found;
  if (views[0].getSizes() != ExprRange(Expr(found.columns())) || views[0].stride(0) != 1) return std::nullopt;
  found.bias = flats[0];
  found.biasOffset = views[0].offset();
  return found;
}

bool Product::isReadInPlace(LoadOp load) const {
  return !load.getMask() && load.getIndices().empty() &&
         load.getAddress()[0] == Expr::dim(0) * columns() + Expr::dim(1);
}

}  // namespace bide
