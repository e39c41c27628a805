// Matmuls by cuBLASLt, with the algorithm for each shape chosen once. PyTorch chooses at every call, which
// costs more than the launch.
#pragma once

#include "runtime/base/eager_op.h"
#include "runtime/cuda/driver.h"

namespace bide {

/// Whether an op is `mm`, `bmm` or a plain `addmm`, under settings that `runMatmul` follows.
bool isPlainMatmul(const EagerOp& op);

/// For such an op's operands, whose slots have these addresses. Null if it is better left to PyTorch.
c10::DataPtr runMatmul(const compiler::Plan::Call& call, const GlobalOpState& globalState,
                       std::span<void* const> addresses, std::span<const int64_t> symbols, const gpu::Queue& queue);
/// For a term of partial_product.h, whose sum lies at `sum`. False if it is better left to PyTorch.
bool runMatmulInto(void* sum, const compiler::Plan::Call& call, const GlobalOpState& globalState,
                   std::span<void* const> addresses, std::span<const int64_t> symbols, const gpu::Queue& queue);

}  // namespace bide
