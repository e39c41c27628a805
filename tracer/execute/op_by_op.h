// Runs a graph op by op, with eager's kernels.
#pragma once

#include <functional>

#include "tracer/graph/graph.h"

namespace bide {

/// What has gone wrong before a graph is run.
struct Damage {
  /// The inputs whose contents cannot be used. Empty if there are none.
  std::vector<bool> inputs;
  /// What a node fails with if it needs one of those, unless that error is known already.
  std::exception_ptr error;
  /// Whether a thread's op in an earlier graph has failed.
  std::function<bool(ThreadId)> hasFailed;
};

struct OpByOpOutcome {
  /// For each thread, the first of its nodes that failed.
  std::vector<std::pair<int, std::exception_ptr>> failures;
  /// The buffers that were not computed. Those that existed before the failure are not among them: they are as it
  /// found them.
  std::vector<bool> poisoned;
};

/// The nodes from `begin` up to `end`.
struct Stretch {
  int begin;
  int end;
};

/// What has been done of a graph before its flush.
struct HeadStart {
  int nodes = 0;
  /// Of the next node's kernel, which must not run again.
  std::exception_ptr failure;
};

/// A faster way through some stretches of a graph, for as long as nothing has failed.
struct Shortcuts {
  struct Task {
    /// Those of a stretch that are needed.
    std::span<const int> nodes;
    /// Of each buffer. It gets the results that are needed later.
    std::span<c10::DataPtr> memory;
    c10::function_ref<bool(int)> isNeededLater;
  };

  /// In order. None writes an input of the graph.
  std::span<const Stretch> stretches;
  /// False if it has changed nothing. If it throws, all that the nodes write is lost.
  std::function<bool(const Task&)> run;
  /// Only with no stretches.
  HeadStart headStart;
};

/// Computes the `wanted` buffers on `device`. `memory` comes with the inputs, and keeps only what is wanted.
/// `counted` says whether the ops show in the metrics.
OpByOpOutcome runOpByOp(const Graph& graph, const std::vector<bool>& wanted, c10::Device device,
                        std::vector<c10::DataPtr>& memory, bool counted, Damage damage = {},
                        const Shortcuts& shortcuts = {}) BIDE_NEEDS_LOCK;

/// A copy of a pending tensor, if a few small integer ops of a large graph make it from inputs that are `sound`.
/// Undefined if not. The graph stays pending, and will compute the same values again.
at::Tensor runAside(const Graph& graph, const LazyStorage& buffer, const at::Tensor& tensor,
                    c10::function_ref<bool(const LazyStorage&)> sound) BIDE_NEEDS_LOCK;

}  // namespace bide
