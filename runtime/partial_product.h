// The terms of a product that `split-temporaries` has cut along its inner dimension.
//
// Each is a call of `mm`. The first has a float32 result if its operands are narrower, and each other has the sum so
// far as a third operand, to which it adds.
#pragma once

#include "runtime/program.h"

namespace bide {

bool isPartialProduct(const compiler::Plan::Call& call, const EagerOp& op);
/// `operands` are the call's, whose slots have these addresses. Returns the first term's result, and null for others.
c10::DataPtr runPartialProduct(const compiler::Plan::Call& call, const Program::Node& node, Tensors operands,
                               std::span<void* const> addresses, std::span<const int64_t> symbols,
                               const std::optional<gpu::Queue>& queue);

}  // namespace bide
