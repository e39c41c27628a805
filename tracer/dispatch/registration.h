// Puts the tracer's kernels into PyTorch's dispatcher, at BackendSelect: below autograd and autocast, and on in every
// thread.
#pragma once

#include <c10/core/DeviceType.h>

#include <optional>

namespace bide {

/// The first call registers the kernels. While they are off, ops skip them at no cost.
void setIntercepting(std::optional<c10::DeviceType> device);

}  // namespace bide
