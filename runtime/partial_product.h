// The terms of a product that `split-temporaries` has cut along its inner dimension.
//
// Each is a call of `mm`. The first has a float32 result if its operands are narrower, and each other has the sum so
// far as a third operand, to which it adds.
#pragma once

#include "runtime/frame.h"

namespace bide {

bool isPartialProduct(const compiler::Plan::Call& call, const EagerOp& op);
Memories runPartialProduct(const Frame& frame, const compiler::Plan::Call& call,
                           const std::optional<gpu::Queue>& queue);

}  // namespace bide
