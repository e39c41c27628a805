// Builds arithmetic on values that are either one number for all lanes, or a vector with a number for each.
//
// Index expressions here are over the emitter's own dimensions: d0 is the lane, and the others are variables,
// such as a thread's row. Keeping them symbolic to the end shows which accesses are contiguous and aligned.
#pragma once

#include "ir/dialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace bide {

class VectorBuilder {
 public:
  VectorBuilder(mlir::ImplicitLocOpBuilder& builder, int64_t count, mlir::IntegerType indexType)
      : builder_(builder), count_(count), indexType_(indexType), ranges_(Expr(count)), variables_(1) {}

  mlir::ImplicitLocOpBuilder& builder() const { return builder_; }
  int64_t count() const { return count_; }
  mlir::IntegerType indexType() const { return indexType_; }
  const Ranges& ranges() const { return ranges_; }
  Expr lane() const { return count_ == 1 ? 0 : Expr::dim(0); }
  /// A new dimension for `value`, which is in [0, extent) wherever it matters.
  Expr variable(mlir::Value value, const Expr& extent);
  void defineSymbol(int index, mlir::Value value) { symbols_[index] = toIndex(value); }
  bool varies(const Expr& expr) const;
  Expr atLane(const Expr& expr, int64_t lane) const;
  /// Whether `expr` counts up by one from lane to lane.
  bool isContiguous(const Expr& expr) const { return count_ > 1 && expr.strideOf(0) == 1 && !varies(expr - lane()); }

  mlir::Value index(const Expr& expr);
  /// 0 <= expr < size; null if that always holds.
  mlir::Value inRange(const Expr& expr, const Expr& size);
  mlir::Value toIndex(mlir::Value integer) { return resize(integer, indexType_); }
  mlir::Value resize(mlir::Value integer, mlir::Type element);

  static bool isVector(mlir::Value value) { return value && llvm::isa<mlir::VectorType>(value.getType()); }
  /// The type with `element`s that has the shape of `like`.
  mlir::Type shaped(mlir::Type element, mlir::Value like) const { return isVector(like) ? vectorOf(element) : element; }
  mlir::Type vectorOf(mlir::Type element) const {
    return count_ == 1 ? element : mlir::VectorType::get(count_, element);
  }
  mlir::Value constant(mlir::Type type, int64_t value);
  mlir::Value spread(mlir::Value value);
  /// Spreads all of the values if any is a vector.
  llvm::SmallVector<mlir::Value, 3> align(mlir::ValueRange values);
  mlir::Value extract(mlir::Value value, int64_t lane);
  mlir::Value assemble(llvm::function_ref<mlir::Value(int64_t lane)> element);
  /// Combines the lanes pairwise.
  mlir::Value reduce(ReduceKind kind, mlir::Value value);

  template <typename Op>
  mlir::Value apply(mlir::Value a, mlir::Value b) {
    auto operands = align({a, b});
    return builder_.createOrFold<Op>(operands[0], operands[1]);
  }
  mlir::Value compare(mlir::arith::CmpIPredicate predicate, mlir::Value a, mlir::Value b);
  // In these, a null mask is true.
  mlir::Value both(mlir::Value a, mlir::Value b);
  mlir::Value select(mlir::Value mask, mlir::Value yes, mlir::Value no);
  void when(mlir::Value mask, llvm::function_ref<void()> yes, llvm::function_ref<void()> no = {});

  using Carried = llvm::SmallVector<mlir::Value>;
  /// for (i = begin; i < end; ++i) carried = body(i, carried)
  Carried loop(mlir::Value begin, mlir::Value end, mlir::ValueRange carried,
               llvm::function_ref<Carried(mlir::Value, mlir::ValueRange)> body);

 private:
  mlir::Value index(const Atom& atom);

  mlir::ImplicitLocOpBuilder& builder_;
  int64_t count_;
  mlir::IntegerType indexType_;
  Ranges ranges_;
  llvm::SmallVector<mlir::Value> variables_;
  llvm::DenseMap<int, mlir::Value> symbols_;
};

}  // namespace bide
