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
  for (const Buffer* buffer : graph.buffers) {
    if (buffer->written && chosen[buffer->index]) storages.push_back(buffer->storage());
  }
  return storages;
}

/// Computes the `wanted` buffers, and returns which could not be. The memory of `damaged` inputs is left alone.
std::vector<bool> runOpByOp(const Graph& graph, const std::vector<bool>& wanted, const std::vector<bool>& damaged,
                            LateErrors& errors) BIDE_NEEDS_LOCK {
  std::vector<c10::DataPtr> memory(graph.buffers.size());
  auto exchangeMemory = [&] {
    for (Buffer* buffer : graph.buffers) {
      if (!damaged[buffer->index]) std::swap(buffer->memory, memory[buffer->index]);
    }
  };
  exchangeMemory();
  auto giveBack = c10::make_scope_exit(exchangeMemory);
  Interpretation outcome = interpret(graph, wanted, graph.stream.device(), memory, /*counted=*/true, damaged);
  for (auto& [node, error] : outcome.failures) {
    // Eager's CPU kernels check indices themselves.
    if (graph.nodes[node].signature().op->indexes && graph.stream.device_type() == c10::kCPU) {
      errors.addBadIndex(graph, node);
    } else {
      errors.add(error, graph, node);
    }
  }
  errors.watch(graph, std::move(outcome.flags), graph.checks);
  return std::move(outcome.spoiled);
}

/// After a step has failed, mostly for want of memory: keeps the results that were finished, and computes op by op
/// those whose inputs are intact. The others are lost to `error`.
void salvage(const Graph& graph, const std::vector<bool>& live, std::unique_ptr<Binding> binding,
             const std::exception_ptr& error, LateErrors& errors) BIDE_NEEDS_LOCK {
  Run& run = binding->run;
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
  std::vector<std::pair<Buffer*, c10::DataPtr>> finished;
  for (Buffer* buffer : graph.buffers) {
    int index = buffer->index;
    if (buffer->input && !live[index] && !begun[index]) buffer->memory = run.reclaim(index);
    damaged[index] = buffer->input && (begun[index] || (!buffer->memory && buffer->bytes != 0));
    int slot = plan.results[index];
    if (slot < 0 || !begun[slot] || unfinished[slot]) continue;
    wanted[index] = false;
    if (!buffer->input) finished.emplace_back(buffer, run.takeResult(index));
  }
  errors.watch(graph, run.takeErrorFlags(), plan.checks);
  binding.reset();
  std::vector<bool> lost = runOpByOp(graph, wanted, damaged, errors);
  for (auto& [buffer, memory] : finished) buffer->memory = std::move(memory);
  for (size_t i = 0; i < lost.size(); ++i) lost[i] = lost[i] && wanted[i];
  errors.add(error, storagesOf(graph, lost));
}

bool convolves(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Graph::Node& node) { return node.signature().op->convolves; });
}

void runCompiled(const Graph& graph, const Variant& variant, std::unique_ptr<Binding> binding,
                 LateErrors& errors) BIDE_NEEDS_LOCK {
  Run& run = binding->run;
  const compiler::Plan& plan = run.program().plan;
  binding->catchUp(graph);
  fitRun(run, graph, variant);
  for (Buffer* buffer : graph.buffers) {
    if (buffer->memory && !variant.live[buffer->index]) run.donate(buffer->index, std::exchange(buffer->memory, {}));
  }
  try {
    if (binding->foreseen || (run.program().target.isGpu() && convolves(graph))) {
      Launcher::get().finish(run, graph.stream);
    } else {
      run.advance(plan.steps.size(), graph.stream);
    }
  } catch (const Overrun&) {
    throw;
  } catch (const std::exception&) {
    return salvage(graph, variant.live, std::move(binding), std::current_exception(), errors);
  }
  for (Buffer* buffer : graph.buffers) {
    if (buffer->written && !buffer->input && variant.live[buffer->index])
      buffer->memory = run.takeResult(buffer->index);
  }
  errors.watch(graph, run.takeErrorFlags(), plan.checks);
  for (int node : run.program().fallbacks) {
    const TrieNode& place = *graph.nodes[node].place;
    JournalEvent event(
        EventKind::Fallback,
        Cause{"has no generated kernel for these arguments", &place.signature->op->handle.operator_name()}.str(),
        place.source);
  }
}

/// A result that an error has spoiled is still an ordinary tensor afterwards, if there is memory for it.
void allocateMissing(const Graph& graph, const std::vector<bool>& live, LateErrors& errors) {
  for (Buffer* buffer : graph.buffers) {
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

void saveOnce(const Graph& graph, Variant& variant, const Settings& settings, Cause cause) {
  if (settings.dumpFolder.empty() || std::exchange(variant.savedIn, settings.dumpFolder) == settings.dumpFolder) return;
  std::string ending = cause.str() + ", at " + language().currentLine().str();
  warnIfThrows("save a graph",
               [&] { saveTrace(toTrace(graph, variant.live, variant, settings), settings.dumpFolder, ending); });
}

}  // namespace

void Executor::execute(const Graph& graph, const Settings& settings, Cause cause, LateErrors& errors) {
  std::vector<bool> live = graph.liveness();
  if (std::ranges::none_of(graph.buffers,
                           [&](const Buffer* buffer) { return buffer->written && live[buffer->index]; })) {
    return lookahead_.drop();
  }
  try {
    CleanDispatch clean;
    c10::StreamGuard stream(graph.stream);
    errors.noteUse();
    std::shared_ptr<Variant> variant = variants_.find(graph, live, settings, cause.learning);
    saveOnce(graph, *variant, settings, cause);
    run(graph, variant, settings, errors);
    allocateMissing(graph, live, errors);
  } catch (const std::exception&) {
    lookahead_.drop();
    errors.add(std::current_exception(), storagesOf(graph, live));
  }
}

void Executor::run(const Graph& graph, const std::shared_ptr<Variant>& variant, const Settings& settings,
                   LateErrors& errors) {
  const std::vector<bool>& live = variant->live;
  std::shared_ptr<const Program> program = cache_.programFor(graph, variant, settings);
  std::unique_ptr<Binding> binding = lookahead_.claim(*variant, program.get());
  if (settings.policy != Policy::Never && !settings.guard) lookahead_.expectAfter(variant);
  if (program) {
    if (settings.check)
      warnIfThrows("check a graph", [&]() BIDE_NEEDS_LOCK { checkProgram(graph, *variant, program, settings); });
    if (!binding) binding = std::make_unique<Binding>(program);
    if (settings.guard) binding->run.guardBuffers();
    return runCompiled(graph, *variant, std::move(binding), errors);
  }
  JournalEvent event(EventKind::Fallback, variant->hopeless ? "a graph that could not be compiled ran op by op"
                                                            : "a graph that was not compiled ran op by op");
  runOpByOp(graph, live, std::vector<bool>(live.size()), errors);
}

SignatureTable::Set Executor::sweep() {
  lookahead_.drop();
  SignatureTable::Set kept;
  variants_.sweep(kept);
  return kept;
}

void Executor::forgetPaths() {
  lookahead_.drop();
  variants_ = {};
  cache_.forgetPaths();
}

}  // namespace bide
