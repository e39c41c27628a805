// Convolutions stay library calls, but the fast kernels of cuDNN and oneDNN take channels last, and those would reorder
// each operand and result by themselves. Asked for in that layout, the tensors between two convolutions are made in it
// too, at no cost. Some grouped convolutions are faster with channels first, and on a GPU are asked for in that.
#pragma once

#include "ir/dialect.h"

namespace bide::decompose {

/// Whether a functionalized graph gains by running all its convolutions with channels last.
bool prefersChannelsLast(mlir::func::FuncOp function, bool gpu);

}  // namespace bide::decompose
