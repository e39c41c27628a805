#include "passes/row_parts.h"

#include "passes/kernel_copier.h"
#include "passes/memory_flow.h"

using namespace mlir;

namespace bide {
namespace {

constexpr int kWhole = -1;
constexpr int64_t kUnknownExtent = int64_t{1} << 31;

SmallVector<ViewType> layoutsOf(CallOp call) {
  return llvm::map_to_vector(call.getLayouts().getAsValueRange<TypeAttr>(), llvm::CastTo<ViewType>);
}

int axisOf(KernelOp kernel) { return kernel.getSpace()[0] == 1 ? 1 : 0; }

/// The first of a tensor's elements in a part.
int64_t startOf(Value flat, int64_t part, int64_t parts) { return numelOf(flat).constantPart() / parts * part; }

/// The extents of one part of a space, and for each position in that, the position in the whole.
std::pair<Exprs, Exprs> partOf(ExprRange space, int axis, const Expr& part, int64_t parts) {
  Exprs extents(space);
  Exprs position = identityIndex(space.size());
  extents[axis] = space[axis].constantPart() / parts;
  position[axis] += part * extents[axis];
  return {extents, position};
}

/// Where a mask keeps only the first positions of each run of rows, as for all tokens but the last of each sequence,
/// gives the runs and those positions a dimension each.
void narrowByMask(Value mask, int axis, Ranges& ranges, Exprs& position) {
  if (auto both = mask.getDefiningOp<arith::AndIOp>()) {
    for (Value term : both.getOperands()) narrowByMask(term, axis, ranges, position);
  }
  auto test = mask.getDefiningOp<InRangeOp>();
  const Atom* inRun = test && test.getIndex()[1].isConstant() ? test.getIndex()[0].asAtom() : nullptr;
  if (inRun == nullptr || inRun->kind != Atom::Kind::Mod || inRun->lhs != Expr::dim(axis)) return;
  std::optional<Expr> runs = ranges.extents()[axis].exactDiv(inRun->rhs);
  if (!runs || !position[axis].uses(axis)) return;
  Expr run = ranges.add(*runs);
  position[axis] += run * inRun->rhs + ranges.add(test.getIndex()[1]) - Expr::dim(axis);
}

/// Whether each part of a space addresses only the same part of `flat`.
bool staysInPart(const Expr& address, ExprRange space, int axis, Value flat, int64_t parts, Value mask = {}) {
  Expr elements = numelOf(flat);
  if (!elements.isConstant() || elements.constantPart() % parts != 0) return false;
  auto [extents, position] = partOf(space, axis, Expr::dim(static_cast<int>(space.size())), parts);
  Ranges ranges(extents);
  Expr part = ranges.add(parts);
  if (mask) narrowByMask(mask, axis, ranges, position);
  int64_t length = elements.constantPart() / parts;
  return ranges.isWithin(ranges.substitute(address, position) - part * length, length);
}

/// A kernel that stores `source`, converted, from element `start` of its result on.
Value copyElements(ImplicitLocOpBuilder& outer, Value source, Value like, Value tied, int64_t start) {
  KernelBody body(outer.getLoc(), {1, numelOf(source)});
  Expr position = denseAddress(body.space());
  Type element = getElementTypeOrSelf(like);
  Value value = LoadOp::create(body.builder(), getElementTypeOrSelf(source), body.input(source), ExprRange(position),
                               ValueRange(), Value());
  if (value.getType() != element) value = arith::TruncFOp::create(body.builder(), element, value);
  StoreOp::create(body.builder(), value, body.output(like, tied), ExprRange(position + start), ValueRange());
  return body.finish(outer, 0).getResult(0);
}

}  // namespace

bool RowParts::hasRows(Operation* op) {
  if (auto kernel = dyn_cast<KernelOp>(op)) {
    return !hasContraction(kernel) && product(kernel.getSpace()).isConstant() &&
           (axisOf(kernel) == 0 || !containsAny<RowReduceOp, ColumnReduceOp>(kernel));
  }
  auto call = dyn_cast<CallOp>(op);
  if (!call || !llvm::is_contained({"mm", "addmm", "bmm"}, call.getCallee()) || !call.getMutated().empty() ||
      call->hasAttr("opaque")) {
    return false;
  }
  return llvm::all_of(llvm::zip(layoutsOf(call), call.getViewed()), [](auto pair) {
    auto [layout, flat] = pair;
    return isa<FloatType>(layout.getDtype()) && layout.getDtype() == getElementTypeOrSelf(flat) &&
           product(layout.getSizes()).isConstant();
  });
}

bool RowParts::sumsParts(Operation* op) const {
  auto call = dyn_cast<CallOp>(op);
  if (!call || call.getCallee() != "mm") return false;
  SmallVector<Value> viewed = call.getViewed();
  ExprRange strides = layoutsOf(call)[0].getStrides();
  return isInner(viewed[1]) || (isInner(viewed[0]) && strides[1].estimate() > strides[0].estimate());
}

bool RowParts::escapes(Value value) const {
  return llvm::any_of(value.getUsers(), [&](Operation* user) { return !members.contains(user); });
}

bool RowParts::isCopied(Value value) {
  // A kernel that updates memory would leave garbage where an index is bad.
  auto kernel = value.getDefiningOp<KernelOp>();
  return !kernel || containsAny<CheckIndexOp>(kernel) || tiedOperand(value) != nullptr ||
         !llvm::all_of(kernel.getOutputBuffer(cast<OpResult>(value).getResultNumber()).getUsers(),
                       llvm::IsaPred<StoreOp>);
}

SmallVector<int> RowParts::axesOf(CallOp call) const {
  if (call.getCallee() == "bmm") return {0, 0, 0};
  if (call.getCallee() == "mm") return sumsParts(call) ? SmallVector{1, 0, kWhole} : SmallVector{0, kWhole, 0};
  ExprRange bias = layoutsOf(call)[0].getSizes();
  return {bias.size() == 2 && bias[0] != 1 ? 0 : kWhole, 0, kWhole, 0};
}

int64_t RowParts::rowsOf(Operation* op) const {
  if (auto kernel = dyn_cast<KernelOp>(op)) return kernel.getSpace()[axisOf(kernel)].constantPart();
  ExprRange first = layoutsOf(cast<CallOp>(op)).end()[-3].getSizes();
  return (sumsParts(op) ? first[1] : product(first.drop_back())).constantPart();
}

bool RowParts::canSplit(KernelOp kernel, int64_t parts) const {
  int64_t rows = rowsOf(kernel);
  if (rows == parts || rows % (parts * std::max<int64_t>(static_cast<int64_t>(kernel.getChunk()), 1)) != 0)
    return false;
  auto tiesWhole = [&](int64_t tie) {
    return tie >= 0 && (!isInner(kernel.getOperand(tie)) || escapes(kernel.getOperand(tie)));
  };
  if (llvm::any_of(kernel.getTies(), tiesWhole)) return false;
  SmallVector<Value> flats(kernel.getInputs());
  llvm::append_range(flats, kernel.getOutputs());
  for (auto [flat, buffer] : llvm::zip(flats, kernel.getBody()->getArguments())) {
    if (!isInner(flat)) continue;
    for (Operation* access : buffer.getUsers()) {
      if (isa<ColumnReduceOp>(access)) continue;
      Exprs space(kernel.getSpace());
      for (Value index : indexOperands(access)) {
        auto check = index.getDefiningOp<CheckIndexOp>();
        space.push_back(check ? check.getSize()[0] : kUnknownExtent);
      }
      auto load = dyn_cast<LoadOp>(access);
      if (!staysInPart(indexExprs(access)[0], space, axisOf(kernel), flat, parts, load ? load.getMask() : Value()))
        return false;
    }
  }
  return true;
}

bool RowParts::canSplit(CallOp call, int64_t parts) const {
  SmallVector<ViewType> layouts = layoutsOf(call);
  for (auto [layout, flat, axis] : llvm::zip(layouts, call.getViewed(), axesOf(call))) {
    if (axis == kWhole) {
      if (isInner(flat) && flat.getDefiningOp() != call) return false;
    } else if (layout.getSizes()[axis].constantPart() % parts != 0 ||
               (isInner(flat) && !staysInPart(layout.getAddress(), layout.getSizes(), axis, flat, parts))) {
      return false;
    }
  }
  Value result = call.getResult(0);
  return !sumsParts(call) ||
         (layouts.back().covers(numelOf(result)) &&
          llvm::none_of(result.getUsers(), [&](Operation* user) { return members.contains(user); }));
}

bool RowParts::canSplit(int64_t parts) const {
  return llvm::all_of(members, [&](Operation* op) {
    return isa<KernelOp>(op) ? canSplit(cast<KernelOp>(op), parts) : canSplit(cast<CallOp>(op), parts);
  });
}

class RowParts::Splitter {
 public:
  Splitter(const RowParts& group, int64_t parts)
      : group_(group), parts_(parts), builder_(group.members.back()->getLoc(), group.members.back()) {
    for (Operation* op : group.members) {
      for (Value result : op->getResults()) {
        if (group.escapes(result) || group.sumsParts(op)) wholes_[result] = Value();
      }
    }
  }

  void run() {
    for (part_ = 0; part_ < parts_; ++part_) {
      for (Operation* op : group_.members) {
        builder_.setLoc(op->getLoc());
        isa<KernelOp>(op) ? add(cast<KernelOp>(op)) : add(cast<CallOp>(op));
      }
    }
    for (auto [result, whole] : wholes_) {
      builder_.setLoc(result.getLoc());
      result.replaceAllUsesWith(whole.getType() == result.getType() ? whole
                                                                    : copyElements(builder_, whole, result, {}, 0));
    }
    for (Operation* op : llvm::reverse(group_.members)) op->erase();
  }

 private:
  int64_t lengthOf(Value flat) const { return startOf(flat, 1, parts_); }
  bool isWrittenWhole(Value result) const { return wholes_.contains(result) && !isCopied(result); }

  Value wholeSoFar(Value result) {
    Value whole = wholes_.lookup(result);
    return whole ? whole : UndefOp::create(builder_, result.getType()).getResult();
  }

  void notePart(Value result, Value part) {
    int64_t start = startOf(result, part_, parts_);
    current_[result] = {.memory = part, .start = isWrittenWhole(result) ? 0 : start};
    if (!wholes_.contains(result)) return;
    Value whole = isWrittenWhole(result) ? part : copyElements(builder_, part, result, wholeSoFar(result), start);
    wholes_[result] = whole;
  }

  void add(KernelOp kernel) {
    auto [space, position] = partOf(kernel.getSpace(), axisOf(kernel), part_, parts_);
    KernelCopier copier(kernel, space, position);
    for (Value operand : kernel.getOperands()) {
      if (group_.isInner(operand)) copier.redirect(operand, current_.at(operand));
    }
    for (OpResult result : kernel->getResults()) {
      OpOperand* tied = tiedOperand(result);
      if (isWrittenWhole(result)) {
        copier.copyOutput(result, numelOf(result), 0, wholeSoFar(result));
      } else {
        copier.copyOutput(result, lengthOf(result), startOf(result, part_, parts_),
                          tied != nullptr ? current_.at(tied->get()).memory : Value());
      }
    }
    KernelOp part = copier.finish(builder_);
    for (auto [result, made] : llvm::zip(kernel->getResults(), part->getResults())) notePart(result, made);
  }

  /// The first term of a sum is a product with a wide result, and each other is added to that as a third operand.
  void add(CallOp call) {
    Value result = call.getResult(0);
    bool sums = group_.sumsParts(call);
    Type element = getElementTypeOrSelf(result);
    if (sums && bytesPerElement(element) < 4) element = builder_.getF32Type();
    SmallVector<Value> inputs;
    SmallVector<Type> layouts;
    for (auto [layout, flat, axis] : llvm::zip(layoutsOf(call), call.getViewed(), group_.axesOf(call))) {
      Stretch stretch = current_.lookup_or(flat, Stretch{.memory = flat});
      if (flat == result) stretch.start = sums ? 0 : startOf(result, part_, parts_);
      if (flat != result) inputs.push_back(stretch.memory);
      Exprs sizes(layout.getSizes());
      Expr offset = layout.getOffset() - stretch.start;
      if (axis != kWhole) {
        sizes[axis] = sizes[axis].constantPart() / parts_;
        offset += part_ * sizes[axis] * layout.getStrides()[axis];
      }
      layouts.push_back(ViewType::get(call.getContext(), flat == result ? element : layout.getDtype(), sizes,
                                      layout.getStrides(), offset));
    }
    SmallVector<int32_t> mutated;
    if (sums && part_ > 0) {
      mutated.push_back(static_cast<int32_t>(inputs.size()));
      inputs.push_back(wholes_.lookup(result));
    }
    Type type = tensorType(sums ? numelOf(result) : lengthOf(result), element);
    Value part = CallOp::create(builder_, type, call.getCallee(), inputs, builder_.getTypeArrayAttr(layouts), mutated,
                                call.getNode(), ArrayRef<int32_t>(), call.getProduct() && !sums)
                     .getResult(0);
    if (sums) {
      wholes_[result] = part;
    } else {
      notePart(result, part);
    }
  }

  const RowParts& group_;
  int64_t parts_;
  int64_t part_ = 0;
  ImplicitLocOpBuilder builder_;
  /// Where this part of each member's result lies.
  DenseMap<Value, Stretch> current_;
  /// For the results that are needed whole, what the parts so far have made of them.
  llvm::MapVector<Value, Value> wholes_;
};

void RowParts::split(int64_t parts) { Splitter(*this, parts).run(); }

}  // namespace bide
