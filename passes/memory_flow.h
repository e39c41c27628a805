// Which values must share memory, and when a kernel may overwrite what it reads.
#pragma once

#include "ir/dialect.h"

namespace bide {

/// On a GPU, an update of an argument up to this size waits until the end, so that what comes before can start early.
inline constexpr int64_t kMaxLateBytes = int64_t{64} << 10;

/// The operand that this result updates in place, or null.
mlir::OpOperand* tiedOperand(mlir::Value result);

/// For each value that becomes the final contents of an argument, directly or by updates in place: that argument.
llvm::DenseMap<mlir::Value, mlir::BlockArgument> findDestinations(mlir::func::FuncOp function);

/// Whether no position of the kernel reads from `input` what another position writes to `output`.
bool canOverwrite(KernelOp kernel, mlir::Value input, unsigned output);

/// Whether a value of this size is worth storing only so that the calls' results among `operands` can be freed, as is
/// the sum of a weight's gradients over the steps of a recurrence.
bool holdsManyResults(auto&& operands, int64_t bytes) {
  constexpr int64_t kLarge = 1 << 20;
  constexpr int64_t kMany = 6;
  auto isLargeResult = [&](mlir::Value operand) {
    return operand.getDefiningOp<CallOp>() && 2 * bytesOf(operand) >= bytes;
  };
  return bytes >= kLarge && llvm::count_if(operands, isLargeResult) >= kMany;
}

}  // namespace bide
