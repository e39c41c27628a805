// Keeps a bad index from an eager CUDA kernel, whose assertion would end the context.
#pragma once

#include "runtime/run.h"
#include "tracer/ops/op_meta.h"

namespace bide {

/// Replaces indices that are out of range by zero, and has the GPU set the flag of `check` if there were any.
void guardIndices(const OpMeta& meta, std::span<at::Tensor> operands, const ErrorFlags& flags, size_t check);

}  // namespace bide
