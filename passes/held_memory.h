// How much memory a graph of kernels and calls holds at each step, its arguments included.
#pragma once

#include "ir/dialect.h"

namespace bide {

/// Describes the graph as it was when this was made. Where sizes are symbolic, the bytes are estimates.
class HeldMemory {
 public:
  explicit HeldMemory(mlir::func::FuncOp function);

  /// The block's ops, and the bytes that are held while each runs.
  llvm::SmallVector<mlir::Operation*> steps;
  llvm::SmallVector<int64_t> bytes;

  int64_t stepOf(mlir::Operation* op) const { return steps_.at(op); }
  int64_t peakStep() const { return llvm::max_element(bytes) - bytes.begin(); }
  int64_t peak() const { return bytes[peakStep()]; }
  /// The last step at which a value has its memory.
  int64_t endOf(mlir::Value value) const { return ends_.at(value); }
  /// Whether a value can be read just before this step with no copy, if its memory is kept until then.
  bool isIntactAt(mlir::Value value, int64_t step) const { return overwrittenAt_.lookup_or(value, step) >= step; }
  bool hasDestination(mlir::Value value) const { return destinations_.contains(value); }
  /// Whether it is made by a step, in memory that no argument owns, and does not leave the graph.
  bool isTemporary(mlir::Value value) const;

 private:
  llvm::DenseMap<mlir::Operation*, int64_t> steps_;
  llvm::DenseMap<mlir::Value, int64_t> ends_;
  llvm::DenseMap<mlir::Value, int64_t> overwrittenAt_;
  llvm::DenseMap<mlir::Value, mlir::BlockArgument> destinations_;
};

}  // namespace bide
