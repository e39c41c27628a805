// Running a graph op by op, which is also how it goes on after a failure.
#pragma once

#include "tracer/execute/deferred_errors.h"
#include "tracer/execute/early_launch.h"
#include "tracer/execute/op_by_op.h"

namespace bide {

/// Computes the `live` buffers, as far as errors allow.
void runWithEagerKernels(const Graph& graph, const std::vector<bool>& live, DeferredErrors& errors,
                         const Shortcuts& shortcuts = {}) BIDE_NEEDS_LOCK;

/// After a run has stopped, at a bad index or mostly for want of memory: keeps the results that were finished, and
/// computes the others op by op. Where that takes an input that the run has changed or freed, the run itself finishes
/// what came before a bad index. Otherwise the failure stands.
void recoverAfterFailure(const Graph& graph, const std::vector<bool>& live, std::unique_ptr<BoundRun> bound,
                         std::exception_ptr error, DeferredErrors& errors) BIDE_NEEDS_LOCK;

}  // namespace bide
