#include "tracer/execute/executor.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include "runtime/guarded_copy.h"
#include "tracer/cache/to_trace.h"
#include "tracer/execute/op_by_op.h"
#include "tracer/execute/self_check.h"
#include "tracer/support/trace_dump.h"

namespace bide {
namespace {

/// The storages of the written buffers among `chosen`.
std::vector<WeakStorage> storagesOf(const Graph& graph, const std::vector<bool>& chosen) {
  std::vector<WeakStorage> storages;
  for (const LazyStorage* buffer : graph.buffers) {
    if (buffer->written && chosen[buffer->index]) storages.push_back(buffer->storage());
  }
  return storages;
}

/// Computes the `wanted` buffers, and returns which could not be. The memory of `damaged` inputs is left alone.
std::vector<bool> runWithEagerKernels(const Graph& graph, const std::vector<bool>& wanted,
                                      const std::vector<bool>& damaged, DeferredErrors& errors) BIDE_NEEDS_LOCK {
  std::vector<c10::DataPtr> memory(graph.buffers.size());
  auto exchangeMemory = [&] {
    for (LazyStorage* buffer : graph.buffers) {
      if (!damaged[buffer->index]) std::swap(buffer->memory, memory[buffer->index]);
    }
  };
  exchangeMemory();
  auto giveBack = c10::make_scope_exit(exchangeMemory);
  OpByOpOutcome outcome = runOpByOp(graph, wanted, graph.stream.device(), memory, /*counted=*/true, damaged);
  for (auto& [node, error] : outcome.failures) {
    // Eager's CPU kernels check indices themselves.
    if (graph.nodes[node].meta().op->indexes && graph.stream.device_type() == c10::kCPU) {
      errors.addBadIndex(graph, node);
    } else {
      errors.add(error, graph, node);
    }
  }
  errors.watch(graph, std::move(outcome.flags), graph.checks);
  return std::move(outcome.poisoned);
}

/// After a step has failed, mostly for want of memory: keeps the results that were finished, and computes op by op
/// those whose inputs are intact. The others are lost to `error`.
void recoverAfterFailure(const Graph& graph, const std::vector<bool>& live, std::unique_ptr<BoundRun> bound,
                         const std::exception_ptr& error, DeferredErrors& errors) BIDE_NEEDS_LOCK {
  Run& run = bound->run;
  const compiler::Plan& plan = run.program().plan;
  std::vector<bool> begun(plan.slotBytes.size());
  std::vector<bool> unfinished(plan.slotBytes.size());
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    // A launch is made whole or not at all, but an eager kernel can fail halfway.
    bool began =
        step < run.stepsTaken() + (std::holds_alternative<compiler::Plan::Call>(plan.steps[step].action) ? 1 : 0);
    for (int slot : plan.steps[step].writes) {
      if (began) begun[slot] = true;
      if (step >= run.stepsTaken()) unfinished[slot] = true;
    }
  }
  std::vector<bool> wanted = live;
  std::vector<bool> damaged(live.size());
  std::vector<std::pair<LazyStorage*, c10::DataPtr>> finished;
  for (LazyStorage* buffer : graph.buffers) {
    int index = buffer->index;
    if (buffer->input && !live[index] && !begun[index]) buffer->memory = run.reclaim(index);
    damaged[index] = buffer->input && (begun[index] || (!buffer->memory && buffer->bytes != 0));
    int slot = plan.results[index];
    if (slot < 0 || !begun[slot] || unfinished[slot]) continue;
    wanted[index] = false;
    if (!buffer->input) finished.emplace_back(buffer, run.takeResult(index));
  }
  errors.watch(graph, run.takeErrorFlags(), plan.checks);
  bound.reset();
  std::vector<bool> lost = runWithEagerKernels(graph, wanted, damaged, errors);
  for (auto& [buffer, memory] : finished) buffer->memory = std::move(memory);
  for (size_t i = 0; i < lost.size(); ++i) lost[i] = lost[i] && wanted[i];
  errors.add(error, storagesOf(graph, lost));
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
  for (LazyStorage* buffer : graph.buffers) {
    if (buffer->memory && !specialization.live[buffer->index])
      run.donate(buffer->index, std::exchange(buffer->memory, {}));
  }
  try {
    if (bound->startedEarly || (run.program().target.isGpu() && convolves(graph))) {
      LaunchThread::get().finish(run, graph.stream);
    } else {
      run.advance(plan.steps.size(), graph.stream);
    }
  } catch (const Overrun&) {
    throw;
  } catch (const std::exception&) {
    return recoverAfterFailure(graph, specialization.live, std::move(bound), std::current_exception(), errors);
  }
  for (LazyStorage* buffer : graph.buffers) {
    if (buffer->written && !buffer->input && specialization.live[buffer->index])
      buffer->memory = run.takeResult(buffer->index);
  }
  errors.watch(graph, run.takeErrorFlags(), plan.checks);
  for (int node : run.program().fallbacks) {
    const TrieNode& trieNode = *graph.nodes[node].trieNode;
    TimedEvent event(
        EventKind::Fallback,
        Cause{"has no generated kernel for these arguments", &trieNode.meta->op->handle.operator_name()}.str(),
        trieNode.source);
  }
}

/// A result that an error has poisoned is still an ordinary tensor afterwards, if there is memory for it.
void allocateMissing(const Graph& graph, const std::vector<bool>& live, DeferredErrors& errors) {
  for (LazyStorage* buffer : graph.buffers) {
    try {
      if (live[buffer->index] && !buffer->memory) buffer->memory = allocate(graph.stream.device(), buffer->bytes);
    } catch (const c10::Error&) {
      errors.add(std::current_exception(), {buffer->storage()});
    }
  }
}

/// For the aids that must not keep a graph from running.
void warnIfThrows(const char* what, c10::function_ref<void()> action) {
  try {
    action();
  } catch (const std::exception& error) {
    TORCH_WARN("bide could not ", what, ": ", error.what());
  }
}

void saveOnce(const Graph& graph, Specialization& specialization, const Settings& settings, Cause cause) {
  if (settings.dumpFolder.empty() || std::exchange(specialization.savedIn, settings.dumpFolder) == settings.dumpFolder)
    return;
  std::string ending = cause.str() + ", at " + frontend().currentLine().str();
  warnIfThrows("save a graph", [&] {
    saveTrace(toTrace(graph, specialization.live, specialization, settings), settings.dumpFolder, ending);
  });
}

}  // namespace

void Executor::execute(const Graph& graph, const Settings& settings, Cause cause, DeferredErrors& errors) {
  std::vector<bool> live = graph.liveness();
  if (std::ranges::none_of(graph.buffers,
                           [&](const LazyStorage* buffer) { return buffer->written && live[buffer->index]; })) {
    return earlyLaunch_.drop();
  }
  try {
    CleanDispatch clean;
    c10::StreamGuard stream(graph.stream);
    errors.noteUse();
    std::shared_ptr<Specialization> specialization = specializations_.find(graph, live, settings, cause.learning);
    saveOnce(graph, *specialization, settings, cause);
    run(graph, specialization, settings, errors);
    allocateMissing(graph, live, errors);
  } catch (const std::exception&) {
    earlyLaunch_.drop();
    errors.add(std::current_exception(), storagesOf(graph, live));
  }
}

void Executor::run(const Graph& graph, const std::shared_ptr<Specialization>& specialization, const Settings& settings,
                   DeferredErrors& errors) {
  const std::vector<bool>& live = specialization->live;
  std::shared_ptr<const Program> program = cache_.programFor(graph, specialization, settings);
  std::unique_ptr<BoundRun> bound = earlyLaunch_.claim(*specialization, program.get());
  if (settings.policy != Policy::Never && !settings.guard) earlyLaunch_.expectAfter(specialization);
  if (program) {
    if (settings.check)
      warnIfThrows("check a graph", [&]() BIDE_NEEDS_LOCK { checkProgram(graph, *specialization, program, settings); });
    if (!bound) bound = std::make_unique<BoundRun>(program);
    if (settings.guard) bound->run.guardBuffers();
    return runCompiled(graph, *specialization, std::move(bound), errors);
  }
  TimedEvent event(EventKind::Fallback, specialization->uncompilable ? "a graph that could not be compiled ran op by op"
                                                                     : "a graph that was not compiled ran op by op");
  runWithEagerKernels(graph, live, std::vector<bool>(live.size()), errors);
}

OpMetaCache::Set Executor::sweep() {
  earlyLaunch_.drop();
  OpMetaCache::Set kept;
  specializations_.sweep(kept);
  return kept;
}

void Executor::forgetPaths() {
  earlyLaunch_.drop();
  specializations_ = {};
  cache_.forgetPaths();
}

}  // namespace bide
