// Lets PyTorch's engine drive a BackwardPass, so that hooks, callbacks and errors work as ever.
#pragma once

#include <c10/core/TensorImpl.h>

namespace bide {

/// Gives `standIn`, a tensor like `root` with no history, a graph of a few nodes whose backward pass is `root`'s.
/// False if the engine is to have `root`'s own graph.
bool standInForRoot(c10::TensorImpl& root, c10::TensorImpl& standIn);

}  // namespace bide
