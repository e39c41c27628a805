// Verifiers and folders.
#include "ir/dialect.h"

using namespace mlir;

namespace bide {
namespace {

ParseResult parseExprList(OpAsmParser& parser, ExprsAttr& attr) {
  FailureOr<Exprs> exprs = parseExprs(parser);
  if (succeeded(exprs)) attr = ExprsAttr::get(parser.getContext(), *exprs);
  return failure(failed(exprs));
}

void printExprList(OpAsmPrinter& printer, Operation* /*op*/, ExprsAttr attr) { printExprs(printer, attr.getValues()); }

constexpr size_t kKernelRank = 2;

/// Checks that there are `count` expressions, over no more than `rank` dimensions.
LogicalResult verifyExprs(Operation* op, ExprRange exprs, size_t count, size_t rank) {
  if (exprs.size() != count) return op->emitOpError("needs ") << count << " expressions, but has " << exprs.size();
  int highest = -1;
  for (const Expr& expr : exprs) {
    expr.walk([&](const Atom& atom) {
      if (atom.kind == Atom::Kind::Dim) highest = std::max(highest, atom.index);
    });
  }
  if (std::cmp_less(highest, rank)) return success();
  return op->emitOpError("uses d") << highest << ", but has only " << rank << " dimensions";
}

/// The dimensions that an op's expressions may use: those of its result in a graph, or of the kernel around it.
size_t rankAt(Value result, ValueRange indices) {
  auto tensor = dyn_cast<RankedTensorType>(result.getType());
  return tensor ? tensor.getRank() : kKernelRank + indices.size();
}

LogicalResult verifyElement(Operation* op, Type actual, Type wanted) {
  if (getElementTypeOrSelf(actual) == getElementTypeOrSelf(wanted)) return success();
  return op->emitOpError("has elements of ")
         << getElementTypeOrSelf(actual) << " where it needs " << getElementTypeOrSelf(wanted);
}

LogicalResult verifyType(Operation* op, Type actual, Type wanted) {
  return actual == wanted ? success() : op->emitOpError("has ") << actual << " where it needs " << wanted;
}

LogicalResult verifyIndices(Operation* op, ValueRange indices, Value shaped) {
  if (llvm::all_of(indices, [&](Value index) { return sizesOf(index) == sizesOf(shaped); })) return success();
  return op->emitOpError("needs indices with the sizes of ") << shaped.getType();
}

LogicalResult verifyFits(Operation* op, ViewType view, Type element, const Expr& size) {
  // A bool has no room for another dtype's bits.
  if (!element.isIntOrFloat() || element.isInteger(1) || view.getDtype().isInteger(1)) {
    if (failed(verifyElement(op, signless(view.getDtype()), element))) return failure();
  }
  Expr last = view.getOffset();
  for (auto [extent, stride] : llvm::zip(view.getSizes(), view.getStrides())) last += (extent - 1) * stride;
  Expr lastByte = ((last + 1) * bytesPerElement(view.getDtype())) - 1;
  if (product(view.getSizes()) == 0 || !Ranges().isNonNegative(lastByte - (size * bytesPerElement(element))))
    return success();
  return op->emitOpError("reaches element ") << last.str() << " of " << size.str();
}

LogicalResult verifyFits(Operation* op, ViewType view, Value flat) {
  return verifyFits(op, view, getElementTypeOrSelf(flat), numelOf(flat));
}

LogicalResult verifyMatrices(Operation* op, ViewType view, TypedValue<BufferType> buffer, Type element) {
  if (view.getSizes().size() != 3 || !view.isConstant())
    return op->emitOpError("needs a batch of matrices whose layout is constant");
  if (failed(verifyElement(op, view.getDtype(), element))) return failure();
  return verifyFits(op, view, buffer.getType().getElementType(), buffer.getType().getSize());
}

LogicalResult verifyMutated(Operation* op, ArrayRef<int32_t> mutated, ValueRange inputs) {
  for (int32_t index : mutated) {
    if (index < 0 || std::cmp_greater_equal(index, inputs.size()) || inputs[index].getType().isIntOrFloat()) {
      return op->emitOpError("mutates input ") << index << ", which is not one of its tensors";
    }
  }
  return success();
}

LogicalResult verifyArgs(Operation* op, DictionaryAttr args, size_t inputs) {
  WalkResult walk = args.walk([&](OperandAttr operand) {
    if (operand.getIndex() < inputs) return WalkResult::advance();
    op->emitOpError("names operand ") << operand.getIndex() << ", but has only " << inputs << " inputs";
    return WalkResult::interrupt();
  });
  return failure(walk.wasInterrupted());
}

LogicalResult verifyUpdates(Operation* op, ArrayRef<int32_t> mutated, ValueRange inputs) {
  if (failed(verifyMutated(op, mutated, inputs))) return failure();
  if (op->getNumResults() < mutated.size()) return op->emitOpError("needs a result for each mutated input");
  for (auto [index, result] : llvm::zip(mutated, op->getResults().take_back(mutated.size()))) {
    if (failed(verifyType(op, result.getType(), inputs[index].getType()))) return failure();
  }
  return success();
}

bool isIdentity(ExprRange index, ExprRange sizes) {
  return llvm::all_of(llvm::enumerate(index), [&](auto entry) {
    return entry.value() == Expr::dim(entry.index()) || (entry.value() == 0 && sizes[entry.index()] == 1);
  });
}

}  // namespace

LogicalResult ViewOp::verify() {
  BufferType buffer = getBuffer().getType();
  return verifyFits(*this, getType(), buffer.getElementType(), buffer.getSize());
}

LogicalResult RunOp::verify() {
  if (failed(verifyMutated(*this, getMutated(), getInputs()))) return failure();
  return verifyArgs(*this, getArgs(), getInputs().size());
}

LogicalResult ExtractOp::verify() {
  if (failed(verifyFits(*this, getLayout(), getSource()))) return failure();
  return verifyType(*this, getType(), getLayout().getValueType());
}

LogicalResult InsertOp::verify() {
  if (failed(verifyFits(*this, getLayout(), getBase()))) return failure();
  if (bytesPerElement(realType(getLayout().getDtype())) < bytesPerElement(getType()))
    return emitOpError("cannot write a part of an element");
  return verifyType(*this, getValue().getType(), getLayout().getValueType());
}

LogicalResult AtenOp::verify() {
  if (failed(verifyUpdates(*this, getMutated(), getInputs()))) return failure();
  return verifyArgs(*this, getArgs(), getInputs().size());
}

SmallVector<Value> CallOp::getViewed() {
  SmallVector<Value> viewed = llvm::map_to_vector(getSources(), [&](int32_t input) { return getOperand(input); });
  if (viewed.empty()) viewed = getInputs();
  llvm::append_range(viewed, getOutputs().take_front(getNumNewOutputs()));
  return viewed;
}

LogicalResult CallOp::verify() {
  if (failed(verifyUpdates(*this, getMutated(), getInputs()))) return failure();
  for (int32_t input : getSources()) {
    if (input < 0 || std::cmp_greater_equal(input, getNumOperands())) return emitOpError("has no input ") << input;
  }
  SmallVector<Value> viewed = getViewed();
  if (getLayouts().size() != viewed.size()) {
    return emitOpError("needs ") << viewed.size() << " layouts, but has " << getLayouts().size();
  }
  for (auto [layout, flat] : llvm::zip(getLayouts().getAsValueRange<TypeAttr>(), viewed)) {
    if (failed(verifyFits(*this, cast<ViewType>(layout), flat))) return failure();
  }
  return success();
}

LogicalResult PackOp::verify() {
  Exprs sizes = sizesOf(getValue());
  if (failed(verifyExprs(*this, getStrides(), sizes.size(), 0))) return failure();
  Type element = getElementTypeOrSelf(getValue());
  if (failed(ViewType::verify([&] { return emitOpError(); }, element, sizes, getStrides(), 0))) return failure();
  auto view = ViewType::get(getContext(), element, sizes, getStrides(), 0);
  if (!view.covers(product(sizes))) return emitOpError("has strides that leave gaps or overlap");
  return verifyType(*this, getType(), tensorType(product(sizes), element));
}

LogicalResult ScatterOp::verify() {
  if (failed(verifyElement(*this, getValue().getType(), getType()))) return failure();
  if (failed(verifyIndices(*this, getIndices(), getValue()))) return failure();
  return verifyExprs(*this, getAddress(), 1, getValue().getType().getRank() + getIndices().size());
}

LogicalResult SplatOp::verify() { return verifyElement(*this, getValue().getType(), getType()); }

LogicalResult ReindexOp::verify() {
  if (failed(verifyElement(*this, getSource().getType(), getType()))) return failure();
  if (failed(verifyIndices(*this, getIndices(), getResult()))) return failure();
  return verifyExprs(*this, getIndex(), getSource().getType().getRank(), getType().getRank() + getIndices().size());
}

/// reindex(x, identity) -> x;  reindex(reindex(x, f), g) -> reindex(x, f . g)
OpFoldResult ReindexOp::fold(FoldAdaptor /*adaptor*/) {
  Exprs sizes = sizesOf(getType());
  bool changed = false;
  if (auto inner = getSource().getDefiningOp<ReindexOp>(); inner && inner.getIndices().empty()) {
    setIndex(Ranges(sizes).substitute(inner.getIndex(), getIndex()));
    getSourceMutable().assign(inner.getSource());
    changed = true;
  }
  if (getIndices().empty() && getSource().getType() == getType() && isIdentity(getIndex(), sizes)) return getSource();
  return changed ? getResult() : OpFoldResult();
}

LogicalResult OverlayOp::verify() {
  if (failed(verifyElement(*this, getSource().getType(), getType()))) return failure();
  return verifyExprs(*this, getIndex(), getSource().getType().getRank(), getType().getRank());
}

/// An overlay that hides all of the background is its source, and an empty one is the background.
OpFoldResult OverlayOp::fold(FoldAdaptor /*adaptor*/) {
  if (numelOf(getSource()) == 0) return getBackground();
  if (getSource().getType() == getType() && isIdentity(getIndex(), sizesOf(getType()))) return getSource();
  return {};
}

LogicalResult ReduceOp::verify() {
  Exprs sizes = sizesOf(getSource());
  auto limit = static_cast<int64_t>(sizes.size());
  for (int64_t dim : llvm::reverse(getDims())) {
    if (dim < 0 || dim >= limit) return emitOpError("needs increasing dimensions of its source");
    sizes.erase(sizes.begin() + dim);
    limit = dim;
  }
  return verifyType(*this, getType(), tensorType(sizes, getElementTypeOrSelf(getSource())));
}

LogicalResult PartialReduceOp::verify() {
  Exprs sizes = sizesOf(getSource());
  Expr size = Ranges().ceilDiv(sizes[0], static_cast<int64_t>(getChunk())) * sizes[1];
  return verifyType(*this, getType(), tensorType(size, getElementTypeOrSelf(getSource())));
}

LogicalResult IndexOp::verify() { return verifyExprs(*this, getIndex(), 1, rankAt(getResult(), getIndices())); }
LogicalResult CheckIndexOp::verify() { return verifyExprs(*this, getSize(), 1, 0); }
LogicalResult PhiloxOp::verify() { return verifyExprs(*this, getIndex(), 3, rankAt(getResult(), getIndices())); }

LogicalResult KernelOp::verify() {
  if (failed(verifyExprs(*this, getSpace(), kKernelRank, 0))) return failure();
  SmallVector<Type> wanted;
  for (Value value : llvm::concat<Value>(ValueRange(getInputs()), ValueRange(getOutputs()))) {
    bool isNumber = value.getType().isIntOrFloat();
    wanted.push_back(isNumber ? value.getType()
                              : BufferType::get(getContext(), getElementTypeOrSelf(value), numelOf(value)));
  }
  if (getBody()->getArgumentTypes() != TypeRange(wanted)) return emitOpError("needs block arguments ") << wanted;
  if (getTile() && (getTile()->size() != kKernelRank || !llvm::hasSingleElement(getBody()->getOps<ContractOp>())))
    return emitOpError("needs two sizes and one contraction for its tile");
  if (getTies().size() != getNumResults() || (getDestinations() && getDestinations()->size() != getNumResults())) {
    return emitOpError("needs one tie, and one destination or none, for each output");
  }
  for (auto [tie, output] : llvm::zip(getTies(), getOutputs())) {
    if (tie == -1) continue;
    if (tie < 0 || tie >= getNumOperands() || getInputs()[tie].getType() != output.getType()) {
      return emitOpError("ties an output to ") << tie << ", which is not an input of its type";
    }
  }
  return success();
}

LogicalResult LoadOp::verify() {
  if (failed(verifyElement(*this, getType(), getBuffer().getType().getElementType()))) return failure();
  return verifyExprs(*this, getAddress(), 1, kKernelRank + getIndices().size());
}

LogicalResult StoreOp::verify() {
  if (failed(verifyElement(*this, getValue().getType(), getBuffer().getType().getElementType()))) return failure();
  if (failed(verifyExprs(*this, getAddress(), 1, kKernelRank + getIndices().size()))) return failure();
  return getPerRow() && getAddress()[0].uses(1) ? emitOpError("is per row, but depends on the column") : success();
}

LogicalResult ContractOp::verify() {
  if (failed(verifyMatrices(*this, getLhsLayout(), getLhs(), getType())) ||
      failed(verifyMatrices(*this, getRhsLayout(), getRhs(), getType())))
    return failure();
  ExprRange lhs = getLhsLayout().getSizes();
  ExprRange rhs = getRhsLayout().getSizes();
  if (lhs[0] != rhs[0] || lhs[2] != rhs[1] || getParentOp().getSpace() != ExprRange{lhs[0] * lhs[1], rhs[2]})
    return emitOpError("needs factors whose product fills the kernel's space");
  return getBias() ? verifyElement(*this, getBias().getType().getElementType(), getType()) : success();
}

LogicalResult ProjectOp::verify() {
  if (failed(verifyMatrices(*this, getRhsLayout(), getRhs(), getValue().getType()))) return failure();
  ExprRange rhs = getRhsLayout().getSizes();
  ExprRange space = getParentOp().getSpace();
  Expr results = getTransposed() ? rhs[0] * space[1] : space[0];
  bool fits = getTransposed() ? rhs[0] * rhs[1] == space[0] : rhs[1] == space[1];
  if (!fits) return emitOpError("needs a factor that fits the kernel's space");
  return verifyType(*this, getBuffer().getType(),
                    BufferType::get(getContext(), getValue().getType(), results * rhs[2]));
}

LogicalResult InRangeOp::verify() { return verifyExprs(*this, getIndex(), 2, kKernelRank + getIndices().size()); }

LogicalResult ColumnReduceOp::verify() {
  if (getParentOp().getChunk() == 0) return emitOpError("needs a kernel with a chunk size");
  return verifyElement(*this, getValue().getType(), getBuffer().getType().getElementType());
}

}  // namespace bide

#define GET_OP_CLASSES
#include "ir/ops.cpp.inc"
