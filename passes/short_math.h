// Cheaper forms of a few functions, for kernels whose few warps must keep up with the tensor cores.
#pragma once

#include "ir/dialect.h"

namespace bide {

/// Rewrites exp(x), 1 + erf(x) and divisions by 1 + exp(x) in float32. They stay good to about 20 bits, so this is only
/// for bodies that work on sums of 16-bit or TF32 products.
void shortenMath(mlir::Block& body);

}  // namespace bide
