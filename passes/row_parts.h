// Runs a group of kernels and matmuls on one part of their rows at a time.
//
// There are so many equal parts of each step, and of each flat tensor that a step makes. Part i of a step may touch
// only part i of the tensors that are made inside the group, and anything of those that come from outside it.
#pragma once

#include "ir/dialect.h"
#include "llvm/ADT/SetVector.h"

namespace bide {

class RowParts {
 public:
  /// The steps, in order.
  llvm::SetVector<mlir::Operation*> members;

  /// Whether it is a kernel whose rows, or else whose elements, are independent, or a matmul.
  static bool hasRows(mlir::Operation* op);

  bool isInner(mlir::Value value) const { return members.contains(value.getDefiningOp()); }
  /// Whether the step is a product over the rows, of which each part gives one term.
  bool sumsParts(mlir::Operation* op) const;
  /// Whether a member's result is needed outside the group, and so has to be whole.
  bool escapes(mlir::Value value) const;
  /// Whether the parts of such a result are copied into the whole, and not written there.
  static bool isCopied(mlir::Value value);
  /// The rows that a member's parts share out.
  int64_t rowsOf(mlir::Operation* op) const;

  bool canSplit(int64_t parts) const;
  /// Replaces the members by their parts, which come where the last member was.
  void split(int64_t parts);

 private:
  class Splitter;

  /// For each of a matmul's layouts, the dimension that is cut, or -1.
  llvm::SmallVector<int> axesOf(CallOp call) const;
  bool canSplit(KernelOp kernel, int64_t parts) const;
  bool canSplit(CallOp call, int64_t parts) const;
};

}  // namespace bide
