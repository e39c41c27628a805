#include "tracer/execute/early_launch.h"

namespace bide {
namespace {

/// A shorter graph is recorded in less time than the GPU would gain.
constexpr size_t kMinNodes = 32;
/// Each visit has a fixed cost, so there is one for this many nodes.
constexpr size_t kNodesPerVisit = 8;
/// An op on a longer list takes Python long enough for the GPU to run dry.
constexpr size_t kLongList = 16;
/// A graph that has come this often in a row, now or the last time, is expected again.
constexpr int64_t kSteadyStreak = 3;

}  // namespace

void BoundRun::catchUp(const Graph& graph) {
  for (; buffers_ < graph.buffers.size(); ++buffers_) {
    if (graph.buffers[buffers_]->input) run.bind(static_cast<int>(buffers_), graph.buffers[buffers_]->memory.get());
  }
  for (; scalars_ < graph.scalars.size(); ++scalars_) run.scalars()[scalars_] = graph.scalars[scalars_];
}

void EarlyLaunch::follow(const Graph& graph) {
  if (!expected_) return;
  bool isUrgent = launchThread_ != nullptr &&
                  (launchThread_->awaitsCaller() || graph.operandsOf(graph.nodes.back()).size() > kLongList);
  if (!isUrgent && graph.nodes.size() % kNodesPerVisit != 0) return;
  if (!matcher_) matcher_.emplace(*expected_);
  if (!matcher_->check(graph)) return drop();
  if (!bound_) {
    std::shared_ptr<const Program> program = expected_->program.lock();
    if (!program) return drop();
    bound_ = std::make_unique<BoundRun>(std::move(program));
    bound_->run.symbols() = matcher_->symbols();
    if (expected_->sizes.isSymbolic()) bound_->run.ops().resize(expected_->path.size());
    if (replays_) bound_->run.useReplay(graph.stream);
    bound_->startedEarly = true;
    launchThread_ = &LaunchThread::get();
    launchThread_->start(bound_->run, graph.stream);
  }
  size_t depth = matcher_->nodesConfirmed();
  const Program& program = bound_->run.program();
  while (stepsAllowed_ < bound_->run.earlyEnd() && std::cmp_less_equal(program.nodesNeeded[stepsAllowed_], depth)) {
    ++stepsAllowed_;
  }
  bindSizes(graph, depth);
  bound_->catchUp(graph);
  launchThread_->allow(bound_->run.rangeOf(stepsAllowed_).first);
}

/// Writes only what no step has been allowed to read.
void EarlyLaunch::bindSizes(const Graph& graph, size_t depth) {
  Run& run = bound_->run;
  for (size_t i = 0; i < run.symbols().size(); ++i) {
    if (run.symbols()[i] != matcher_->symbols()[i]) run.symbols()[i] = matcher_->symbols()[i];
  }
  for (; !run.ops().empty() && nodesBound_ < depth; ++nodesBound_)
    run.ops()[nodesBound_] = graph.nodes[nodesBound_].meta().eager.get();
}

std::unique_ptr<BoundRun> EarlyLaunch::claim(const Specialization& specialization, const Program* program) {
  // After an error the flush starts afresh. It meets the same error, if it was one, and knows what to do about it.
  bool startedEarly = bound_ && std::exchange(launchThread_, nullptr)->stop() && expected_.get() == &specialization &&
                      &bound_->run.program() == program;
  std::unique_ptr<BoundRun> bound = startedEarly ? std::move(bound_) : nullptr;
  drop();
  return bound;
}

void EarlyLaunch::expectAfter(const std::shared_ptr<Specialization>& flushed, bool replays) {
  replays_ = replays;
  std::shared_ptr<Specialization> last = last_.lock();
  if (last && last != flushed) {
    last->successorIsSteady = last->successor.lock() == flushed && last->streak == streak_;
    last->successor = flushed;
    last->streak = streak_;
  }
  streak_ = last == flushed ? streak_ + 1 : 1;
  last_ = flushed;
  std::shared_ptr<Specialization> next = std::max(streak_, flushed->streak) >= kSteadyStreak ? flushed : nullptr;
  // The last round of an inner loop begins like the others, so a guess that it is one of them would be run in vain.
  if (flushed->successorIsSteady && streak_ <= flushed->streak)
    next = streak_ < flushed->streak ? flushed : flushed->successor.lock();
  if (!next || next->path.size() < kMinNodes) return;
  std::shared_ptr<const Program> program = next->program.lock();
  if (program && program->target.isGpu()) expected_ = std::move(next);
}

void EarlyLaunch::drop() {
  if (launchThread_ != nullptr) std::exchange(launchThread_, nullptr)->stop();
  matcher_.reset();
  expected_.reset();
  bound_.reset();
  stepsAllowed_ = 0;
  nodesBound_ = 0;
}

}  // namespace bide
