// Which values must share memory, and when a kernel may overwrite what it reads.
#pragma once

#include "ir/dialect.h"

namespace bide {

/// The operand that this result updates in place, or null.
mlir::OpOperand* tiedOperand(mlir::Value result);

/// For each value that becomes the final contents of an argument, directly or by updates in place: that argument.
llvm::DenseMap<mlir::Value, mlir::BlockArgument> findHomes(mlir::func::FuncOp function);

/// Whether no position of the kernel reads from `input` what another position writes to `output`.
bool canOverwrite(KernelOp kernel, mlir::Value input, unsigned output);

}  // namespace bide
