// Builds the body of a kernel, sharing equal ops as it goes.
#pragma once

#include "ir/dialect.h"
#include "llvm/ADT/MapVector.h"

namespace bide {

/// On a kernel whose one store adds to this many bins for each row. They start at zero, and are summed in float32.
inline constexpr llvm::StringLiteral kBinsAttr = "bide.bins";

class KernelBody {
 public:
  KernelBody(mlir::Location location, ExprRange space);

  mlir::ImplicitLocOpBuilder& builder() { return builder_; }
  ExprRange space() const { return space_; }
  /// The block argument for a value from outside.
  mlir::Value input(mlir::Value outer);
  /// The buffer of a new output that has the type of `replaced`, and updates `tied` in place if there is one.
  mlir::Value output(mlir::Value replaced, mlir::Value tied = {});
  mlir::Value output(mlir::Type flat, mlir::Value tied = {});
  /// The result of an op that was just built, or that of an earlier equal op.
  mlir::Value share(mlir::Value value);
  /// Inserts the kernel. Its results are in the order of the calls of `output`.
  KernelOp finish(mlir::OpBuilder& outer, int64_t chunk);

 private:
  struct Output {
    mlir::Type type;
    mlir::Value tied;
    mlir::BlockArgument buffer;
  };
  mlir::BlockArgument addArgument(mlir::Type outer);

  Exprs space_;
  mlir::Block block_;
  mlir::ImplicitLocOpBuilder builder_;
  llvm::MapVector<mlir::Value, mlir::BlockArgument> inputs_;
  llvm::SmallVector<Output> outputs_;
  llvm::DenseMap<size_t, llvm::SmallVector<mlir::Operation*, 1>> shared_;
};

/// The operand or the result of a kernel that an argument of its body stands for.
mlir::Value outerValue(mlir::Value argument);
/// The index expressions of an op in a kernel, which may be none.
ExprRange indexExprs(mlir::Operation* op);
void setIndexExprs(mlir::Operation* op, ExprRange exprs);
/// The same in another space, at each position of which the op's own row and column are `position`.
Exprs moveExprs(mlir::Operation* op, Exprs position, ExprRange space);
/// The operands that the dimensions past d1 stand for.
mlir::ValueRange indexOperands(mlir::Operation* op);

}  // namespace bide
