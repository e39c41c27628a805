// Starts the program that a steady loop is about to need, while its graph is still being recorded.
//
// The program is the one for the whole step, so nothing is lost to a cut. It goes only as far as the recorded nodes
// confirm, and stops before it overwrites an input. If the step then turns out otherwise, the work is dropped.
#pragma once

#include "tracer/execute/launch_thread.h"
#include "tracer/execute/prefix_matcher.h"

namespace bide {

/// Gives a run the graph's inputs and numbers, as they arrive.
class BoundRun {
 public:
  explicit BoundRun(std::shared_ptr<const Program> program) : run(std::move(program)) {}
  void catchUp(const Graph& graph);

  Run run;
  /// The launch thread has taken the run's first steps.
  bool startedEarly = false;

 private:
  size_t buffers_ = 0;
  size_t scalars_ = 0;
};

class EarlyLaunch {
 public:
  EarlyLaunch() = default;
  ~EarlyLaunch() { drop(); }
  EarlyLaunch(const EarlyLaunch&) = delete;
  EarlyLaunch& operator=(const EarlyLaunch&) = delete;

  /// Called after each node.
  void follow(const Graph& graph) BIDE_NEEDS_LOCK;
  /// The run that is under way, if it is one of this program for this specialization.
  std::unique_ptr<BoundRun> claim(const Specialization& specialization, const Program* program);
  /// Notes which specialization was flushed, and expects the one that came after it before.
  void expectAfter(const std::shared_ptr<Specialization>& flushed, bool replays);
  void drop();

 private:
  void bindSizes(const Graph& graph, size_t depth);

  std::weak_ptr<Specialization> last_;
  /// How often that one has come in a row.
  int64_t streak_ = 0;
  std::shared_ptr<Specialization> expected_;
  std::unique_ptr<BoundRun> bound_;
  /// Has the run while it is not null.
  LaunchThread* launchThread_ = nullptr;
  std::optional<PrefixMatcher> matcher_;
  bool replays_ = false;
  size_t nodesBound_ = 0;
  size_t stepsAllowed_ = 0;
};

}  // namespace bide
