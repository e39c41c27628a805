// Runs a finished graph, compiled or op by op, and leaves the results in its buffers.
#pragma once

#include "tracer/cache/program_cache.h"
#include "tracer/cache/specialization_table.h"
#include "tracer/execute/deferred_errors.h"
#include "tracer/execute/early_launch.h"
#include "tracer/execute/loop_bodies.h"
#include "tracer/execute/run_ahead.h"
#include "tracer/support/event_log.h"

namespace bide {

class Executor {
 public:
  /// Never throws: what goes wrong is kept in `errors`.
  void execute(const Graph& graph, const Settings& settings, Cause cause, DeferredErrors& errors) BIDE_NEEDS_LOCK;
  void follow(const Graph& graph) BIDE_NEEDS_LOCK { earlyLaunch_.follow(graph); }
  /// Called after each op or whole region, when only tensors can still use a temporary.
  void runAhead(const Graph& graph, const Settings& settings, DeferredErrors& errors) BIDE_NEEDS_LOCK;
  /// The OpMetas that it still needs.
  OpMetaCache::Set sweep();
  void forgetPaths();

 private:
  void run(const Graph& graph, const std::shared_ptr<Specialization>& specialization, const Settings& settings,
           DeferredErrors& errors) BIDE_NEEDS_LOCK;
  void runUncompiled(const Graph& graph, Specialization& specialization, const Settings& settings,
                     DeferredErrors& errors) BIDE_NEEDS_LOCK;

  SpecializationTable specializations_;
  ProgramCache cache_{"a graph", /*usesBackground=*/true};
  LoopBodies loopBodies_;
  EarlyLaunch earlyLaunch_;
  std::unique_ptr<RunAhead> ahead_;
};

}  // namespace bide
