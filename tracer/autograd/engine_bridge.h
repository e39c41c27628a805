// Lets PyTorch's engine drive a `BackwardReplay`, so that hooks, callbacks and errors work as ever.
#pragma once

#include <c10/core/TensorImpl.h>

#include <span>

namespace bide {

/// Logs why a backward pass is left to the engine.
void noteEngineRun(const char* reason);

/// Gives `standIn`, a tensor like `root` with no history, a graph of a few nodes whose backward pass is `root`'s.
/// False if the engine is to have `root`'s own graph. `wanted` are the leaves of `autograd.grad`, if it is that.
bool standInForRoot(c10::TensorImpl& root, c10::TensorImpl& standIn, std::span<c10::TensorImpl* const> wanted);

}  // namespace bide
