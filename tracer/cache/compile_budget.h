// Keeps the time that `auto` spends on compiling in proportion to the work that has been done. Both are estimates from
// the graphs alone, since compiling can change the last bits of a result.
#pragma once

#include "tracer/cache/specialization.h"

namespace bide {

class CompileBudget {
 public:
  /// Call it for each graph that runs.
  void earn(const Graph& graph, Specialization& specialization);
  bool affords(const Graph& graph, const Specialization& specialization);
  void spend(const Graph& graph, Specialization& specialization);

 private:
  /// Enough for a small graph, which a user would not notice.
  static constexpr double kFirstSeconds = 0.25;

  double seconds_ = kFirstSeconds;
  /// The work since a graph was last steady.
  double unsteadySeconds_ = 0;
  /// The most work that a graph with symbolic sizes has done, among those refused since the last compile.
  double busiestWaiting_ = 0;
};

}  // namespace bide
