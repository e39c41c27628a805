#include "passes/memory_flow.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_RESOLVEVIEWS
#include "passes/passes.h.inc"

namespace {

/// A write of less than this share of its buffer is cheaper in place than by rewriting all of it.
constexpr int64_t kMinShare = 4;

/// A view seen as a box within its buffer, once the buffer is given a fitting shape.
struct Box {
  Exprs bufferSizes;
  /// The view's index at d0, d1, ... of the buffer, which is out of range outside the box.
  Exprs index;
  /// Where the view is only one element thick, it needs an extra dimension for that to show.
  size_t extraDims = 0;
};

std::optional<Box> findBox(ViewType view, const Expr& bufferSize) {
  if (!view.getOffset().isConstant()) return std::nullopt;
  SmallVector<size_t> order;
  for (auto [dim, size] : llvm::enumerate(view.getSizes())) {
    if (size != 1) order.push_back(dim);
  }
  llvm::sort(order,
             [&](size_t a, size_t b) { return view.getStrides()[a].estimate() > view.getStrides()[b].estimate(); });
  Box box{.index = Exprs(view.getSizes().size(), 0)};
  Ranges ranges;
  Expr span = bufferSize;
  Expr offset = view.getOffset();
  for (size_t dim : order) {
    const Expr& stride = view.getStrides()[dim];
    std::optional<Expr> extent = span.exactDiv(stride);
    if (!extent) return std::nullopt;
    Expr start = ranges.div(offset, stride);
    if (!ranges.isNonNegative(*extent - start - view.getSizes()[dim])) return std::nullopt;
    box.index[dim] = Expr::dim(static_cast<int>(box.bufferSizes.size())) - start;
    box.bufferSizes.push_back(*extent);
    offset = ranges.mod(offset, stride);
    span = stride;
  }
  if (span != 1) {
    box.index.push_back(Expr::dim(static_cast<int>(box.bufferSizes.size())) - offset);
    box.bufferSizes.push_back(span);
    box.extraDims = 1;
  }
  return box;
}

class Resolver {
 public:
  explicit Resolver(func::FuncOp function) : builder_(UnknownLoc::get(function.getContext()), function.getContext()) {
    for (unsigned i = 0; i < function.getNumResults(); ++i) {
      if (auto destination = function.getResultAttrOfType<IntegerAttr>(i, kDestinationAttr))
        inPlace_.insert(function.getArgument(destination.getInt()));
    }
    for (Operation& op : llvm::reverse(function.front())) {
      auto insert = dyn_cast<InsertOp>(op);
      if (!insert) continue;
      auto before = insert.getBase().getDefiningOp<InsertOp>();
      if (before && (coveredLater_.contains(insert) || insert.getLayout().covers(numelOf(insert))))
        coveredLater_.insert(before);
    }
  }

  void resolve(Operation* op) {
    builder_.setLoc(op->getLoc());
    builder_.setInsertionPoint(op);
    for (Value result : op->getResults()) {
      OpOperand* tied = tiedOperand(result);
      if (tied != nullptr && inPlace_.contains(tied->get())) inPlace_.insert(result);
    }
    Value result;
    if (auto extract = dyn_cast<ExtractOp>(op)) result = read(extract.getSource(), extract.getLayout());
    if (auto insert = dyn_cast<InsertOp>(op))
      result = write(insert.getValue(), insert.getBase(), insert.getLayout(), isOverwritten(insert));
    if (!result) return;
    op->getResult(0).replaceAllUsesWith(result);
    op->erase();
  }

 private:
  /// The latest write to a buffer.
  struct Write {
    ViewType layout;
    Value value;
    Value base;
  };

  /// Whether the next write to the buffer is to the same elements, or a later one is to all.
  bool isOverwritten(InsertOp insert) const {
    return coveredLater_.contains(insert) || llvm::any_of(insert->getUsers(), [&](Operation* user) {
             auto next = dyn_cast<InsertOp>(user);
             return next && next.getBase() == insert && next.getLayout() == insert.getLayout();
           });
  }

  Value read(Value flat, ViewType layout) {
    if (Write last = writes_.lookup(flat); last.layout == layout) return last.value;
    RankedTensorType type = layout.getValueType();
    if (flat.getDefiningOp<UndefOp>() || product(layout.getSizes()) == 0) {
      return SplatOp::create(builder_, type,
                             arith::ConstantOp::create(builder_, builder_.getZeroAttr(type.getElementType())));
    }
    auto pack = flat.getDefiningOp<PackOp>();
    if (!pack) return builder_.createOrFold<ReindexOp>(type, flat, ExprRange(layout.getAddress()), ValueRange());
    if (auto splat = pack.getValue().getDefiningOp<SplatOp>()) return SplatOp::create(builder_, type, splat.getValue());
    Exprs index =
        Ranges(layout.getSizes()).delinearize(layout.getAddress(), sizesOf(pack.getValue()), pack.getStrides());
    return builder_.createOrFold<ReindexOp>(type, pack.getValue(), index, ValueRange());
  }

  Value write(Value value, Value base, ViewType layout, bool isOverwritten) {
    if (product(layout.getSizes()) == 0) return base;
    if (Write last = writes_.lookup(base); last.layout == layout) {
      if (last.value == value && (inPlace_.contains(base) || !inPlace_.contains(last.base))) return base;
      base = last.base;
    }
    Value flat;
    if (layout.covers(numelOf(base))) {
      flat = PackOp::create(builder_, base.getType(), value, layout.getStrides());
    } else if (inPlace_.contains(base) && !isOverwritten) {
      flat = scatter(value, base, layout);
      inPlace_.insert(flat);
    } else {
      flat = writePart(value, base, layout);
    }
    writes_[flat] = {.layout = layout, .value = value, .base = base};
    return flat;
  }

  Value scatter(Value value, Value base, ViewType layout) {
    return ScatterOp::create(builder_, value, base, ExprRange(layout.getAddress()), ValueRange());
  }

  Value writePart(Value value, Value base, ViewType layout) {
    auto pack = base.getDefiningOp<PackOp>();
    bool uniform = pack && pack.getValue().getDefiningOp<SplatOp>();
    bool large = bytesOf(value) * kMinShare >= bytesOf(base);
    std::optional<Box> box = uniform || large ? findBox(layout, numelOf(base)) : std::nullopt;
    if (!box) return scatter(value, base, layout);

    Exprs sizes(layout.getSizes());
    sizes.append(box->extraDims, 1);
    value = builder_.createOrFold<ReindexOp>(tensorType(sizes, getElementTypeOrSelf(value)), value,
                                             identityIndex(layout.getSizes().size()), ValueRange());
    Exprs strides = contiguousStrides(box->bufferSizes);
    Value background = read(base, ViewType::get(layout.getContext(), layout.getDtype(), box->bufferSizes, strides, 0));
    return PackOp::create(builder_, base.getType(), OverlayOp::create(builder_, value, box->index, background),
                          strides);
  }

  ImplicitLocOpBuilder builder_;
  DenseMap<Value, Write> writes_;
  /// Arguments that are updated, and their contents after updates in place. Another stream or thread may be writing
  /// their other elements, so those must not be stored again.
  DenseSet<Value> inPlace_;
  DenseSet<Operation*> coveredLater_;
};

struct ResolveViews : impl::ResolveViewsBase<ResolveViews> {
  void runOnOperation() override {
    if (getOperation().isExternal()) return;
    Resolver resolver(getOperation());
    for (Operation& op : llvm::make_early_inc_range(getOperation().front())) resolver.resolve(&op);
    eraseDeadOps(getOperation().front());
  }
};

}  // namespace
}  // namespace bide
