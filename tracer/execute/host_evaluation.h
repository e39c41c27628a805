// Computes a pending number on the host, such as the answer to a check on a mask, so that its read needs no flush.
#pragma once

#include "tracer/graph/graph.h"

namespace bide {

/// The value of a pending one-element tensor, if a few small integer ops make it. The graph stays pending. On a GPU,
/// where there is `fetch`, they may read small inputs: it is given those, and has to see that each is known on the
/// host.
std::optional<c10::Scalar> evaluateOnHost(const Graph& graph, const LazyStorage& buffer, const at::Tensor& tensor,
                                          const std::function<void(std::span<LazyStorage* const>)>& fetch)
    BIDE_NEEDS_LOCK;

}  // namespace bide
