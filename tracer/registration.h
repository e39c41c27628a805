// Puts the tracer's kernels into PyTorch's dispatcher, at BackendSelect: below autograd and autocast, and on in every
// thread.
#pragma once

namespace bide {

/// The first call registers the kernels. While they are off, ops skip them at no cost.
void setIntercepting(bool on);
/// Makes `empty` and `empty_strided` put off their allocations inside a scope.
void registerFactories();

}  // namespace bide
