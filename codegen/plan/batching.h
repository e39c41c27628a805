// Joins independent launches into one: any number of one kernel, as for the parameters in an optimizer's step, or a few
// small kernels that differ, as for the query, key and value of one token.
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
  /// The code of a launch: one kernel, or several side by side.
  llvm::SmallVector<KernelOp, 1> kernels;
  std::string name;
  /// The runs of words that the kernel must have room for.
  int capacity = 1;
};

std::vector<DraftStep> batchLaunches(std::vector<DraftStep> steps, const compiler::Target& target);

}  // namespace bide
