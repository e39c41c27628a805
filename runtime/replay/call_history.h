// Whether a call keeps its arguments from run to run. A graph cannot give a library's kernels new ones.
#pragma once

#include "runtime/replay/memory_plan.h"

namespace bide {

class CallHistory {
 public:
  CallHistory(const Program& program, const compiler::Plan::Call& call);

  /// Notes this run's arguments, and says whether they are the last run's.
  bool observe(const Frame& frame, const MemoryPlan& memory, const void* arena);
  /// A graph was lost to new arguments. They have to stay the same for longer before there is another.
  void noteGraphLost();
  /// Why it cannot be in a graph now, or null.
  const char* obstacle() const;

 private:
  const compiler::Plan::Call* call_;
  std::vector<const compiler::Size*> symbolicSizes_;
  int firstScalar_;
  int scalarCount_ = 0;
  const char* fixedObstacle_ = nullptr;
  std::vector<int64_t> arguments_;
  int64_t steadyRuns_ = 0;
  int graphsLost_ = 0;
};

}  // namespace bide
