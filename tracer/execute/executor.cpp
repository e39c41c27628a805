#include "tracer/execute/executor.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include "runtime/base/simulated_streams.h"
#include "runtime/guarded_copy.h"
#include "runtime/replay/replay.h"
#include "tracer/cache/to_trace.h"
#include "tracer/execute/recovery.h"
#include "tracer/execute/self_check.h"
#include "tracer/support/trace_dump.h"

namespace bide {
namespace {

/// Up to this much of the inputs that were dropped is kept to the end of a run, so that it can start again if it fails.
constexpr int64_t kMaxKeptBytes = int64_t{64} << 20;

/// Lets a run free the inputs that were dropped, each after its last use.
void donateDropped(const Graph& graph, const std::vector<bool>& live, Run& run) {
  auto isDropped = [&](const LazyStorage* buffer) { return buffer->memory && !live[buffer->index]; };
  int64_t bytes = 0;
  for (const LazyStorage* buffer : graph.buffers) bytes += isDropped(buffer) ? buffer->bytes : 0;
  if (bytes <= kMaxKeptBytes) return;
  for (LazyStorage* buffer : graph.buffers) {
    if (isDropped(buffer)) run.donate(buffer->index, std::exchange(buffer->memory, {}));
  }
}

bool convolves(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Graph::Node& node) { return node.meta().op->convolves; });
}

void runCompiled(const Graph& graph, const Specialization& specialization, std::unique_ptr<BoundRun> bound,
                 DeferredErrors& errors) BIDE_NEEDS_LOCK {
  Run& run = bound->run;
  const compiler::Plan& plan = run.program().plan;
  bound->catchUp(graph);
  fitRun(run, graph, specialization);
  donateDropped(graph, specialization.live, run);
  run.setCollectives(graph.collectives);
  run.allowCapture();
  try {
    if (bound->startedEarly || (run.program().target.isGpu() && convolves(graph))) {
      LaunchThread::get().finish(run, graph.stream);
    } else {
      run.advance(plan.steps.size(), graph.stream);
    }
    if (!run.program().target.isGpu() && run.errorFlags().any()) throw BadIndex();
  } catch (const Overrun&) {
    throw;
  } catch (const std::exception&) {
    return recoverAfterFailure(graph, specialization.live, std::move(bound), std::current_exception(), errors);
  }
  for (LazyStorage* buffer : graph.buffers) {
    if (buffer->written && !buffer->input && specialization.live[buffer->index])
      buffer->memory = run.takeResult(buffer->index);
  }
  for (size_t i = 0; i < run.earlyResultEvents().size(); ++i)
    graph.buffers[run.program().earlyResults[i].second]->known = {.finished = run.earlyResultEvents()[i]};
  if (run.program().target.isGpu()) errors.watch(graph, run.program(), run.takeErrorFlags());
  for (int node : run.program().fallbacks) {
    const TrieNode& trieNode = *graph.nodes[node].trieNode;
    TimedEvent event(
        EventKind::Fallback,
        Cause{"has no generated kernel for these arguments", &trieNode.meta->op->handle.operator_name()}.str(),
        trieNode.source);
  }
  for (auto& [node, reason] : Replay::obstaclesOf(run.program()))
    TimedEvent event(EventKind::Uncaptured, std::move(reason), graph.nodes[std::max(node, 0)].trieNode->source);
}

/// For the results that no op has given memory.
void allocateMissing(const Graph& graph, const std::vector<bool>& live, DeferredErrors& errors) {
  for (LazyStorage* buffer : graph.buffers) {
    try {
      if (live[buffer->index] && !buffer->memory) buffer->memory = allocate(graph.stream.device(), buffer->bytes);
    } catch (const c10::Error&) {
      if (!errors.hasErrors()) errors.add(std::current_exception(), graph, static_cast<int>(graph.nodes.size()) - 1);
    }
  }
}

void saveOnce(const Graph& graph, Specialization& specialization, const Settings& settings, Cause cause) {
  if (settings.dumpFolder.empty() || std::exchange(specialization.savedIn, settings.dumpFolder) == settings.dumpFolder)
    return;
  std::string ending = cause.str() + ", at " + frontend().currentLine().str();
  try {
    saveTrace(toTrace(graph, specialization.live, specialization, settings), settings.dumpFolder, ending);
  } catch (const std::exception& error) {
    TORCH_WARN("bide could not save a graph: ", error.what());
  }
}

}  // namespace

void Executor::runAhead(const Graph& graph, const Settings& settings, DeferredErrors& errors) {
  if (!ahead_) {
    // It applies updates at once, so no earlier error may be on its way.
    if (!RunAhead::isDue(graph) || settings.policy != Policy::Auto || !settings.runsGpuKernels() ||
        !errors.isSureToBeSound())
      return;
    earlyLaunch_.drop();
    ahead_ = std::make_unique<RunAhead>(graph.stream, settings.simulateGpu);
  }
  ahead_->follow(graph);
}

void Executor::execute(const Graph& graph, const Settings& settings, Cause cause, DeferredErrors& errors) {
  auto endRunAhead = c10::make_scope_exit([&] { ahead_.reset(); });
  std::vector<bool> live = graph.liveness();
  if (std::ranges::none_of(graph.buffers,
                           [&](const LazyStorage* buffer) { return buffer->written && live[buffer->index]; })) {
    return earlyLaunch_.drop();
  }
  try {
    CleanDispatch clean;
    gpu::PrimaryContextGuard context(graph.stream);
    c10::StreamGuard stream(graph.stream);
    errors.awaitChecksBefore(graph, live);
    if (errors.isUnsettled()) {
      earlyLaunch_.drop();
      runWithEagerKernels(graph, live, errors);
    } else {
      specializations_.widen(graph, live);
      std::shared_ptr<Specialization> specialization = specializations_.find(graph, live, settings, cause.learning);
      saveOnce(graph, *specialization, settings, cause);
      run(graph, specialization, settings, errors);
    }
    allocateMissing(graph, live, errors);
  } catch (const std::exception&) {
    earlyLaunch_.drop();
    errors.add(std::current_exception(), graph, 0);
    for (const LazyStorage* buffer : graph.buffers) live[buffer->index] = live[buffer->index] && !buffer->input;
    errors.poison(graph, live);
  }
}

void Executor::run(const Graph& graph, const std::shared_ptr<Specialization>& specialization, const Settings& settings,
                   DeferredErrors& errors) {
  std::shared_ptr<const Program> program = cache_.programFor(graph, specialization, settings);
  if (program && !graph.nodes.back().trieNode->hasProgram) RunAhead::noteProgram(graph);
  if (program && ahead_ && ahead_->isReversible()) ahead_.reset();
  std::unique_ptr<BoundRun> bound = earlyLaunch_.claim(*specialization, program.get());
  if (settings.policy != Policy::Never && !settings.guard)
    earlyLaunch_.expectAfter(specialization, settings.cudaGraphs);
  if (!program || ahead_) return runUncompiled(graph, *specialization, settings, errors);
  if (settings.check && graph.collectives.empty()) checkProgram(graph, *specialization, program, settings);
  if (!bound) {
    bound = std::make_unique<BoundRun>(program);
    if (settings.cudaGraphs && !settings.guard) bound->run.useReplay(graph.stream);
  }
  if (settings.guard) bound->run.guardBuffers();
  runCompiled(graph, *specialization, std::move(bound), errors);
}

void Executor::runUncompiled(const Graph& graph, Specialization& specialization, const Settings& settings,
                             DeferredErrors& errors) {
  std::string cause = specialization.uncompilable ? "a graph that could not be compiled ran op by op"
                                                  : "a graph that was not compiled ran op by op";
  if (specialization.recompileReason != nullptr && settings.policy != Policy::Never)
    cause += specialization.sizes.isSymbolic() ? ": its sizes keep changing"
                                               : std::string(": ") + specialization.recompileReason;
  Shortcuts shortcuts;
  if (settings.policy == Policy::Auto && !errors.hasErrors()) shortcuts.stretches = loopBodies_.stretchesOf(graph);
  if (settings.runsGpuKernels())
    RunAhead::notePath(graph, specialization.recompileReason != nullptr && shortcuts.stretches.empty());
  if (ahead_) shortcuts = {.headStart = ahead_->finish(graph)};
  if (!shortcuts.stretches.empty()) cause += ", apart from the body of a loop whose length changes";
  size_t served = 0;
  shortcuts.run = [&](const Shortcuts::Task& task) BIDE_NEEDS_LOCK {
    bool hasRun = loopBodies_.run(graph, task, settings);
    served += hasRun ? task.nodes.size() : 0;
    return hasRun;
  };
  TimedEvent event(EventKind::Fallback, std::move(cause));
  if (settings.simulateGpu) simulated::beginLaunch(graph.stream.id());
  runWithEagerKernels(graph, specialization.live, errors, shortcuts);
  specialization.shareInBodies = static_cast<double>(served) / static_cast<double>(graph.nodes.size());
}

OpMetaCache::Set Executor::sweep() {
  earlyLaunch_.drop();
  OpMetaCache::Set kept;
  loopBodies_.sweep(kept);
  specializations_.sweep(kept);
  return kept;
}

void Executor::forgetPaths() {
  earlyLaunch_.drop();
  specializations_ = {};
  cache_.forgetPaths();
  loopBodies_.forgetPaths();
}

}  // namespace bide
