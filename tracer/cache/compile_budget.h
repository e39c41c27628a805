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

  /// Whether it seems to be a plain loop's graph, which has nothing better to do than to wait for its program.
  bool isInPlainLoop(const Specialization& specialization) const;
  /// Whether it is among the first few, and so short that a user would not notice the wait.
  bool goesUnnoticed(const Graph& graph) const;
  double secondsWorked() const { return secondsWorked_; }
  /// The `secondsWorked` at which a compile that is handed to the background now should have ended.
  double bookBackground(const Graph& graph);

 private:
  /// Enough for a small graph, which a user would not notice.
  static constexpr double kFirstSeconds = 0.25;

  bool isInYoungLoop(const Specialization& specialization) const;

  double seconds_ = kFirstSeconds;
  double secondsWorked_ = 0;
  double secondsSpent_ = 0;
  double backgroundFreeAt_ = 0;
  /// When a graph with symbolic sizes was last seen.
  int64_t lastSymbolic_ = 0;
  /// The work since a graph was last steady.
  double unsteadySeconds_ = 0;
  /// The most work that a graph with symbolic sizes has done, among those refused since the last compile.
  double busiestWaiting_ = 0;
};

}  // namespace bide
