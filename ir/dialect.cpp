// Registration, types and the helpers on them.
#include "ir/dialect.h"

#include "llvm/ADT/TypeSwitch.h"
#include "mlir/IR/DialectImplementation.h"

using namespace mlir;

#include "ir/dialect.cpp.inc"
#include "ir/enums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "ir/attrs.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "ir/types.cpp.inc"

namespace bide {
namespace {

bool isDtype(Type type) {
  if (auto integer = dyn_cast<IntegerType>(type)) {
    return type.isSignlessInteger(1) ||
           (!integer.isSigned() && llvm::is_contained({8U, 16U, 32U, 64U}, integer.getWidth()));
  }
  return isa<Float32Type, Float64Type>(realType(type)) || isa<Float16Type, BFloat16Type>(type) || isFloat8(type);
}

}  // namespace

void BideDialect::initialize() {
  // NOLINTBEGIN(clang-analyzer-core.StackAddressEscape): MLIR's registration templates trip it.
  addAttributes<
#define GET_ATTRDEF_LIST
#include "ir/attrs.cpp.inc"
      >();
  addTypes<
#define GET_TYPEDEF_LIST
#include "ir/types.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "ir/ops.cpp.inc"
      >();
  // NOLINTEND(clang-analyzer-core.StackAddressEscape)
}

LogicalResult ViewType::verify(function_ref<InFlightDiagnostic()> emitError, Type dtype, StoredExprs sizes,
                               StoredExprs strides, Expr offset) {
  if (!isDtype(dtype)) return emitError() << "a view holds numbers, not " << dtype;
  if (sizes.size() != strides.size()) {
    return emitError() << "a view of rank " << sizes.size() << " cannot have " << strides.size() << " strides";
  }
  Exprs all{std::move(offset)};
  llvm::append_range(all, llvm::concat<const Expr>(sizes, strides));
  for (const Expr& expr : all) {
    if (expr.usesDims() || (expr.isConstant() && expr.constantPart() < 0)) {
      return emitError() << "'" << expr.str() << "' is not a valid size, stride or offset";
    }
  }
  return success();
}

Expr ViewType::getAddress() const {
  Expr address = getOffset();
  for (auto [i, size, stride] : llvm::enumerate(getSizes(), getStrides())) {
    if (size != 1) address += Expr::dim(static_cast<int>(i)) * stride;
  }
  return address;
}

bool ViewType::covers(const Expr& size) const {
  if (getOffset() != 0 || product(getSizes()) != size) return false;
  if (size == 0) return true;
  SmallVector<size_t> left;
  for (size_t i = 0; i < getSizes().size(); ++i) {
    if (getSizes()[i] != 1) left.push_back(i);
  }
  for (Expr expected = 1; !left.empty();) {
    auto* next = llvm::find_if(left, [&](size_t i) { return getStrides()[i] == expected; });
    if (next == left.end()) return false;
    expected *= getSizes()[*next];
    left.erase(next);
  }
  return true;
}

ViewType ViewType::splitInto(Type part) const {
  int64_t parts = bytesPerElement(getDtype()) / bytesPerElement(part);
  Exprs sizes(getSizes());
  Exprs strides = llvm::map_to_vector<4>(getStrides(), [&](const Expr& stride) { return stride * parts; });
  sizes.push_back(parts);
  strides.push_back(1);
  return ViewType::get(getContext(), part, sizes, strides, getOffset() * parts);
}

ViewType ViewType::asReal() const { return isa<ComplexType>(getDtype()) ? splitInto(realType(getDtype())) : *this; }

RankedTensorType ViewType::getValueType() const { return tensorType(getSizes(), signless(getDtype())); }

RankedTensorType tensorType(ExprRange sizes, Type element) {
  SmallVector<int64_t> shape;
  Exprs symbolic;
  for (const Expr& size : sizes) {
    shape.push_back(size.isConstant() ? size.constantPart() : ShapedType::kDynamic);
    if (!size.isConstant()) symbolic.push_back(size);
  }
  return RankedTensorType::get(shape, element,
                               symbolic.empty() ? Attribute() : ExprsAttr::get(element.getContext(), symbolic));
}

Exprs sizesOf(Type tensor) {
  auto type = cast<RankedTensorType>(tensor);
  auto encoding = dyn_cast_if_present<ExprsAttr>(type.getEncoding());
  ExprRange symbolic = encoding ? encoding.getValues() : ExprRange();
  Exprs sizes;
  for (int64_t size : type.getShape()) {
    sizes.push_back(ShapedType::isDynamic(size) && !symbolic.empty() ? symbolic.consume_front() : Expr(size));
  }
  return sizes;
}

Type signless(Type dtype) {
  bool asBits = dtype.isUnsignedInteger() || isFloat8(dtype);
  return asBits ? IntegerType::get(dtype.getContext(), dtype.getIntOrFloatBitWidth()) : dtype;
}

Type realType(Type dtype) {
  auto complex = dyn_cast<ComplexType>(dtype);
  return complex ? complex.getElementType() : dtype;
}

int64_t bytesPerElement(Type type) {
  Type element = getElementTypeOrSelf(type);
  return int64_t{isa<ComplexType>(element) ? 2 : 1} * ((realType(element).getIntOrFloatBitWidth() + 7) / 8);
}

int64_t bytesOf(Value tensor) { return numelOf(tensor).estimate() * bytesPerElement(tensor.getType()); }

bool isInMemory(Value value) {
  return isa<RankedTensorType>(value.getType()) &&
         (isa<BlockArgument>(value) || value.getDefiningOp()->hasTrait<InMemory>());
}

bool isElementwise(Operation* op) { return op->hasTrait<OpTrait::Elementwise>() || isa<CheckIndexOp>(op); }

TypedAttr identityOf(ReduceKind kind, Type element) {
  if (isa<FloatType>(element)) {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    constexpr std::array kIdentities{0.0, 1.0, -kInfinity, kInfinity};
    return FloatAttr::get(element, kIdentities.at(static_cast<size_t>(kind)));
  }
  unsigned width = element.getIntOrFloatBitWidth();
  bool isSigned = width > 1;
  switch (kind) {
    case ReduceKind::Sum: return IntegerAttr::get(element, APInt(width, 0));
    case ReduceKind::Product: return IntegerAttr::get(element, APInt(width, 1));
    case ReduceKind::Max: return IntegerAttr::get(element, isSigned ? APInt::getSignedMinValue(width) : APInt(1, 0));
    case ReduceKind::Min: return IntegerAttr::get(element, isSigned ? APInt::getSignedMaxValue(width) : APInt(1, 1));
  }
  llvm_unreachable("unknown reduction");
}

Value combine(ImplicitLocOpBuilder& builder, ReduceKind kind, Value a, Value b) {
  Type element = getElementTypeOrSelf(a);
  auto pick = [&]<typename FloatOp, typename IntOp, typename BoolOp>() -> Value {
    if (isa<FloatType>(element)) return FloatOp::create(builder, a, b);
    if (element.isInteger(1)) return BoolOp::create(builder, a, b);
    return IntOp::create(builder, a, b);
  };
  switch (kind) {
    case ReduceKind::Sum: return pick.operator()<arith::AddFOp, arith::AddIOp, arith::OrIOp>();
    case ReduceKind::Product: return pick.operator()<arith::MulFOp, arith::MulIOp, arith::AndIOp>();
    case ReduceKind::Max: return pick.operator()<arith::MaximumFOp, arith::MaxSIOp, arith::OrIOp>();
    case ReduceKind::Min: return pick.operator()<arith::MinimumFOp, arith::MinSIOp, arith::AndIOp>();
  }
  llvm_unreachable("unknown reduction");
}

Value cloneElementwise(OpBuilder& builder, Operation* op, ValueRange operands, Type type) {
  Operation* clone = op->cloneWithoutRegions();
  clone->setOperands(operands);
  clone->getResult(0).setType(type);
  return builder.insert(clone)->getResult(0);
}

}  // namespace bide
