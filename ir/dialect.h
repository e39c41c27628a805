// The bide dialect: see types.td and ops.td.
#pragma once

#include "ir/expr.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace bide {

template <typename Op>
class InMemory : public mlir::OpTrait::TraitBase<Op, InMemory> {};

/// A list in a type or an attribute. It owns its elements, since MLIR's arena would never destroy them.
struct StoredExprs : Exprs {
  template <std::convertible_to<ExprRange> Range>
  StoredExprs(const Range& exprs) : Exprs(ExprRange(exprs)) {}
  // NOLINTNEXTLINE(readability-identifier-naming): LLVM looks it up by name.
  friend llvm::hash_code hash_value(const StoredExprs& exprs) { return llvm::hash_combine_range(exprs); }
};

mlir::FailureOr<Expr> parseExpr(mlir::AsmParser& parser);
mlir::FailureOr<Exprs> parseExprs(mlir::AsmParser& parser);
void printExprs(mlir::AsmPrinter& printer, ExprRange exprs);

}  // namespace bide

#include "ir/dialect.h.inc"
#include "ir/enums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "ir/attrs.h.inc"
#define GET_TYPEDEF_CLASSES
#include "ir/types.h.inc"
#define GET_OP_CLASSES
#include "ir/ops.h.inc"

namespace bide {

/// On a function argument: nothing outside the graph can read this buffer again.
inline constexpr llvm::StringLiteral kDroppedAttr = "bide.dropped";
/// On a function result: the argument in whose memory it must end up.
inline constexpr llvm::StringLiteral kDestinationAttr = "bide.destination";

mlir::RankedTensorType tensorType(ExprRange sizes, mlir::Type element);
Exprs sizesOf(mlir::Type tensor);
inline Exprs sizesOf(mlir::Value tensor) { return sizesOf(tensor.getType()); }
inline Expr numelOf(mlir::Value tensor) { return product(sizesOf(tensor)); }
inline bool isFloat8(mlir::Type dtype) { return llvm::isa<mlir::Float8E4M3FNType, mlir::Float8E5M2Type>(dtype); }
/// The element type of values of a dtype. It drops the sign, and keeps an 8-bit float as its bits: ops say how they
/// read their operands.
mlir::Type signless(mlir::Type dtype);
/// The dtype of a complex number's parts, or else the dtype itself.
mlir::Type realType(mlir::Type dtype);
int64_t bytesPerElement(mlir::Type type);
/// An estimate, where sizes are symbolic.
int64_t bytesOf(mlir::Value tensor);
bool isInMemory(mlir::Value value);
inline bool hasContraction(KernelOp kernel) { return !kernel.getBody()->getOps<ContractOp>().empty(); }
/// Whether each element of the result depends only on the same element of the tensor operands.
bool isElementwise(mlir::Operation* op);
/// The value that leaves a reduction unchanged.
mlir::TypedAttr identityOf(ReduceKind kind, mlir::Type element);
/// One step of a reduction, on numbers, vectors or tensors.
mlir::Value combine(mlir::ImplicitLocOpBuilder& builder, ReduceKind kind, mlir::Value a, mlir::Value b);
/// The same op on other operands, with another shape: tensors become elements, elements become vectors.
mlir::Value cloneElementwise(mlir::OpBuilder& builder, mlir::Operation* op, mlir::ValueRange operands, mlir::Type type);

}  // namespace bide
