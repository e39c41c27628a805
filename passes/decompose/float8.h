// Conversions between float32 and the 8-bit floats, on their bits, since only the newest GPUs have instructions for
// them.
#pragma once

#include "passes/decompose/tensor.h"

namespace bide::decompose {

Tensor fromFloat8(const Tensor& x);
/// Rounds to nearest even. What is too large becomes infinite, or NaN in a dtype that has no infinity.
Tensor toFloat8(const Tensor& x, mlir::Type dtype);

}  // namespace bide::decompose
