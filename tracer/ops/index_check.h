// Checks an op's indices outside any kernel.
#pragma once

#include <span>

#include "tracer/ops/op_meta.h"

namespace bide {

/// Whether an index is out of range, among the operands that are `readable`. It waits for the GPU if they are there.
bool hasBadIndex(const OpMeta& meta, std::span<const at::Tensor* const> operands,
                 c10::function_ref<bool(const at::Tensor&)> readable);
/// For any op that is about to run. Eager's CUDA kernels would end the context.
bool hasBadIndex(const OpMeta& meta, const Tensors& operands);

}  // namespace bide
