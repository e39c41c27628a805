// Runs a graph op by op, with eager's kernels.
#pragma once

#include "runtime/run.h"
#include "tracer/graph/graph.h"

namespace bide {

struct OpByOpOutcome {
  /// The nodes that threw. Those that depend on them were skipped.
  std::vector<std::pair<int, std::exception_ptr>> failures;
  /// On CUDA, for the graph's checks.
  ErrorFlags flags;
  /// The buffers that were not computed.
  std::vector<bool> poisoned;
};

/// Computes the `wanted` buffers on `device`. `memory` comes with the inputs, and keeps only what is wanted.
/// `counted` says whether the ops show in the metrics. Ops on inputs that are `poisoned` are skipped.
OpByOpOutcome runOpByOp(const Graph& graph, const std::vector<bool>& wanted, c10::Device device,
                        std::vector<c10::DataPtr>& memory, bool counted,
                        std::vector<bool> poisoned = {}) BIDE_NEEDS_LOCK;

/// The value of a pending one-element tensor, if a few small integer ops made it from nothing. The graph stays pending.
std::optional<c10::Scalar> evaluateOnHost(const Graph& graph, const LazyStorage& buffer,
                                          const at::Tensor& tensor) BIDE_NEEDS_LOCK;

}  // namespace bide
