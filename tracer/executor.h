// Runs a finished graph, compiled or op by op, and leaves the results in its buffers.
#pragma once

#include "tracer/late_errors.h"
#include "tracer/lookahead.h"

namespace bide {

class Executor {
 public:
  /// Never throws: what goes wrong is kept in `errors`.
  void execute(const Graph& graph, const Settings& settings, LateErrors& errors);
  void follow(const Graph& graph) { lookahead_.follow(graph); }
  void forgetPaths();

 private:
  void run(const Graph& graph, const std::vector<bool>& live, const Settings& settings, LateErrors& errors);

  ProgramCache cache_;
  Lookahead lookahead_;
};

}  // namespace bide
