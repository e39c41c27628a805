// For rules that put a result together from pieces.
#pragma once

#include "passes/decompose/rule.h"

namespace bide::decompose {

/// Whether another op uses the op's first result, which may then fuse with it.
bool isReadInGraph(const Call& call);

/// Whether the op's result is so large that a CPU had better store each piece in a loop of its own. One loop over all
/// of it would fuse with its readers, but computes every piece at every element, under a mask.
bool storesPiecesApart(const Call& call);

/// The pieces make up the op's result along `dim`, as it is seen with `sizes`.
Tensor join(const Call& call, llvm::ArrayRef<Tensor> pieces, int64_t dim, ExprRange sizes, bool apart = false);

}  // namespace bide::decompose
