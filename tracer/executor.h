// Runs a finished graph, compiled or op by op, and leaves the results in its buffers.
#pragma once

#include "tracer/journal.h"
#include "tracer/late_errors.h"
#include "tracer/lookahead.h"
#include "tracer/program_cache.h"
#include "tracer/variant_table.h"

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
