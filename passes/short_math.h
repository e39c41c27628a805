// Cheaper forms of a few functions, for kernels whose few warps must keep up with the tensor cores.
#pragma once

#include "ir/dialect.h"

namespace bide {

/// log2(erfc(x)) / x for x >= 0, the highest power first: a minimax fit, which gives erfc to within 4e-8 and falls
/// forever.
inline constexpr std::array kErfcExponent{-3.31188494e-05, 0.000355385855, -0.00122997479, -0.001147517,
                                          0.0285365824,    -0.148591548,   -0.918397069,   -1.62790966};

/// Rewrites exp(x), 1 + erf(x) and divisions by 1 + exp(x) in float32. They stay good to about 20 bits, so this is only
/// for bodies that work on sums of 16-bit or TF32 products.
void shortenMath(mlir::Block& body);

}  // namespace bide
