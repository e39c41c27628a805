// Runs a finished graph, compiled or op by op, and leaves the results in its buffers.
#pragma once

#include "tracer/cache/program_cache.h"
#include "tracer/cache/specialization_table.h"
#include "tracer/execute/deferred_errors.h"
#include "tracer/execute/early_launch.h"
#include "tracer/support/event_log.h"

namespace bide {

class Executor {
 public:
  /// Never throws: what goes wrong is kept in `errors`.
  void execute(const Graph& graph, const Settings& settings, Cause cause, LateErrors& errors) BIDE_NEEDS_LOCK;
  void follow(const Graph& graph) BIDE_NEEDS_LOCK { lookahead_.follow(graph); }
  /// The signatures that it still needs.
  SignatureTable::Set sweep();
  void forgetPaths();

 private:
  void run(const Graph& graph, const std::shared_ptr<Variant>& variant, const Settings& settings,
           LateErrors& errors) BIDE_NEEDS_LOCK;

  VariantTable variants_;
  ProgramCache cache_;
  Lookahead lookahead_;
};

}  // namespace bide
