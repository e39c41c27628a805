// Joins independent launches of one kernel into one launch, as for the parameters in an optimizer's step.
#pragma once

#include "codegen/interface.h"
#include "ir/dialect.h"

namespace bide {

/// A step of a plan before its kernel has been compiled.
struct DraftStep {
  decltype(compiler::Plan::Step::action) action;
  llvm::SmallVector<int> reads;
  llvm::SmallVector<int> writes;
  /// What it runs: one op, or the kernels of a batch.
  llvm::SmallVector<mlir::Operation*, 1> ops;
  KernelOp kernel;
  std::string name;
  /// The runs of words that the kernel must have room for.
  int capacity = 1;
};

std::vector<DraftStep> batchLaunches(std::vector<DraftStep> steps);

}  // namespace bide
