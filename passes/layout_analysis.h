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
  struct Layout {
    /// Zero where the value is the same all along a dimension.
    llvm::SmallVector<int64_t, 4> strides;
    /// The bytes that are read this way; the heaviest operand decides.
    int64_t weight = 0;
  };
  Layout layoutOf(mlir::Value value) const;
  Layout through(mlir::Value source, ExprRange index, mlir::Value result) const;

  llvm::DenseMap<mlir::Value, Layout> layouts_;
};

}  // namespace bide
