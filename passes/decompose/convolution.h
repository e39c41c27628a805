// Convolutions stay library calls, but cuDNN's fast kernels take channels last, and it would transpose each operand and
// result by itself. Asked for in that layout, the tensors between two convolutions are made in it too, at no cost.
#pragma once

#include "ir/dialect.h"

namespace bide::decompose {

/// Whether a functionalized graph gains by running all its convolutions with channels last.
bool prefersChannelsLast(mlir::func::FuncOp function);

Exprs channelsLastStrides(ExprRange sizes);

}  // namespace bide::decompose
