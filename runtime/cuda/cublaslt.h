// Matrix products by cuBLASLt, with the algorithm for each shape chosen once. PyTorch chooses at every call, which
// costs more than the launch.
#pragma once

#include "runtime/base/eager_op.h"
#include "runtime/cuda/driver.h"

namespace bide {

/// Whether an op is `mm`, `bmm` or a plain `addmm`, under settings that `multiply` follows.
bool isPlainProduct(const EagerOp& op);

/// For such an op's operands, whose slots have these addresses. Null if it is better left to PyTorch.
c10::DataPtr multiply(const compiler::Plan::Call& call, const Ambient& ambient, std::span<void* const> addresses,
                      std::span<const int64_t> symbols, const gpu::Queue& queue);

}  // namespace bide
