// Estimates how the data behind each value lies in memory, so that loops can follow it.
#pragma once

#include "ir/dialect.h"

namespace bide {

class LayoutAnalysis {
 public:
  /// Takes note of an op. Ops must come in program order.
  void visit(mlir::Operation* op);
  /// The dimensions of a value, from the one with the largest stride to the one with the smallest.
  llvm::SmallVector<int64_t> order(mlir::Value value) const;
  /// Dense strides in that order.
  Exprs denseStrides(mlir::Value value) const;

 private:
  /// The operand that reads the most elements decides. Among equals it is the newest, so that a sum that starts in an
  /// odd layout, such as a residual stream, takes on that of the terms that are added to it.
  struct Weight {
    int64_t elements = 0;
    int64_t birth = 0;
    auto operator<=>(const Weight&) const = default;
  };
  struct Layout {
    /// Zero where the value is the same all along a dimension.
    llvm::SmallVector<int64_t, 4> strides;
    Weight weight;
  };
  Layout layoutOf(mlir::Value value) const;
  Layout ownOrNeighbours(mlir::Value value) const;
  Layout through(mlir::Value source, ExprRange index, mlir::Value result) const;

  llvm::DenseMap<mlir::Value, Layout> layouts_;
  llvm::DenseMap<mlir::Value, int64_t> births_;
  int64_t clock_ = 0;
};

/// Whether a GPU is faster with one kernel that reduces each of so many columns of this length and uses the result, as
/// in a softmax, than with several that follow the order of memory.
bool normalizesInOneKernel(const Expr& columns, const Expr& length);

}  // namespace bide
