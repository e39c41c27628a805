// Makes a kernel out of some of the outputs of another, or out of some of its rows. It must have no contraction.
#pragma once

#include "llvm/ADT/SetVector.h"
#include "passes/kernel_body.h"

namespace bide {

/// Memory that stands for a flat tensor from its element `start` on.
struct Stretch {
  mlir::Value memory;
  int64_t start = 0;
};

class KernelCopier {
 public:
  explicit KernelCopier(KernelOp kernel) : KernelCopier(kernel, kernel.getSpace(), identityIndex(2)) {}
  /// `position` is the kernel's own row and column, at each position of `space`.
  KernelCopier(KernelOp kernel, ExprRange space, ExprRange position);

  /// Makes the loads from an operand read other memory.
  void redirect(mlir::Value operand, Stretch stretch) { redirected_[operand] = stretch; }
  /// Makes a value of the body a load.
  void loadInstead(mlir::Value inner, mlir::Value memory, const Expr& address);

  // Each of these adds a result.
  void copyOutput(mlir::OpResult result);
  /// The output becomes `elements` long, begins at its element `start`, and updates `tied` if there is one.
  void copyOutput(mlir::OpResult result, const Expr& elements, int64_t start, mlir::Value tied);
  /// Stores a value of the body for each position, row by row.
  void storeDensely(mlir::Value inner);

  KernelOp finish(mlir::OpBuilder& outer);

 private:
  mlir::Value copy(mlir::Value inner);
  mlir::Operation* clone(mlir::Operation* op, mlir::Value buffer, int64_t start);

  KernelOp kernel_;
  Exprs position_;
  KernelBody body_;
  llvm::DenseMap<mlir::Value, Stretch> redirected_;
  llvm::DenseMap<mlir::Value, mlir::Value> copies_;
  bool reducesColumns_ = false;
};

/// The ops of a kernel's body that `op` needs, and itself. The search does not go past the values that are `known`.
llvm::SetVector<mlir::Operation*> opsBehind(mlir::Operation* op, llvm::function_ref<bool(mlir::Value)> known = {});

/// Whether a kernel reads only a few of the elements of `flat`, and updates nothing.
bool takesSamples(KernelOp kernel, mlir::Value flat);
llvm::SmallVector<LoadOp> loadsFrom(KernelOp kernel, llvm::ArrayRef<mlir::Value> operands);

/// The address of each position of a kernel's space, row by row.
Expr denseAddress(ExprRange space);

template <typename... Ops>
bool containsAny(KernelOp kernel) {
  return llvm::any_of(*kernel.getBody(), [](mlir::Operation& op) { return llvm::isa<Ops...>(op); });
}

}  // namespace bide
