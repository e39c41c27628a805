#include "tracer/executor.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include "tracer/check.h"
#include "tracer/dump.h"
#include "tracer/interpret.h"
#include "tracer/journal.h"
#include "tracer/to_trace.h"

namespace bide {
namespace {

void runOpByOp(const Graph& graph, const std::vector<bool>& live, LateErrors& errors) {
  std::vector<c10::DataPtr> memory;
  for (Buffer* buffer : graph.buffers) memory.push_back(std::exchange(buffer->memory, {}));
  auto giveBack = c10::make_scope_exit([&] {
    for (Buffer* buffer : graph.buffers) buffer->memory = std::move(memory[buffer->index]);
  });
  Interpretation outcome = interpret(graph, live, graph.stream.device(), memory, /*counted=*/true);
  for (auto& [node, error] : outcome.failures) {
    // Eager's CPU kernels check indices themselves.
    if (graph.nodes[node].signature().op->indexes && graph.stream.device_type() == c10::kCPU) {
      errors.addBadIndex(graph, node);
    } else {
      errors.add(error, graph, {&node, 1});
    }
  }
  errors.watch(graph, std::move(outcome.flags), graph.checks);
}

/// False if the run failed with its inputs intact, so that the graph can still run op by op.
bool runCompiled(const Graph& graph, const Variant& variant, Binding& binding, LateErrors& errors) {
  Run& run = binding.run;
  const compiler::Plan& plan = run.program().plan;
  binding.catchUp(graph);
  run.symbols() = variant.offsets.match(graph).value();
  std::vector<Buffer*> donated;
  for (Buffer* buffer : graph.buffers) {
    if (!buffer->memory || variant.live[buffer->index]) continue;
    donated.push_back(buffer);
    run.donate(buffer->index, std::exchange(buffer->memory, {}));
  }
  try {
    run.advance(plan.steps.size(), graph.stream);
  } catch (const std::exception&) {
    for (Buffer* buffer : donated) buffer->memory = run.reclaim(buffer->index);
    if (run.stepsTaken() < plan.firstInputWrite &&
        std::ranges::all_of(donated, [](Buffer* buffer) { return bool(buffer->memory); })) {
      return false;
    }
    throw;
  }
  for (Buffer* buffer : graph.buffers) {
    if (buffer->written && !buffer->input && variant.live[buffer->index])
      buffer->memory = run.takeResult(buffer->index);
  }
  errors.watch(graph, run.takeErrorFlags(), plan.checks);
  for (int node : run.program().fallbacks) {
    const TrieNode& place = *graph.nodes[node].place;
    JournalEvent event(EventKind::Fallback,
                       Cause{"has no generated kernel for these arguments", place.signature->op}.str(), place.source);
  }
  return true;
}

/// For the aids that must not keep a graph from running.
void warnIfThrows(const char* what, c10::function_ref<void()> action) {
  try {
    action();
  } catch (const std::exception& error) {
    TORCH_WARN("bide could not ", what, ": ", error.what());
  }
}

}  // namespace

void Executor::execute(const Graph& graph, const Settings& settings, LateErrors& errors) {
  std::vector<bool> live = graph.liveness();
  if (std::ranges::none_of(graph.buffers,
                           [&](const Buffer* buffer) { return buffer->written && live[buffer->index]; })) {
    return lookahead_.drop();
  }
  try {
    CleanDispatch clean;
    c10::StreamGuard stream(graph.stream);
    errors.noteUse();
    run(graph, live, settings, errors);
    // A result that an error has spoiled is still an ordinary tensor afterwards.
    for (Buffer* buffer : graph.buffers) {
      if (live[buffer->index] && !buffer->memory) buffer->memory = allocate(graph.stream.device(), buffer->bytes);
    }
  } catch (const std::exception&) {
    errors.add(std::current_exception(), graph, {});
  }
}

void Executor::run(const Graph& graph, const std::vector<bool>& live, const Settings& settings, LateErrors& errors) {
  std::shared_ptr<Variant> variant = cache_.variantOf(graph, live);
  if (!settings.dumpFolder.empty() && std::exchange(variant->savedIn, settings.dumpFolder) != settings.dumpFolder) {
    warnIfThrows("save a graph",
                 [&] { saveTrace(toTrace(graph, live, variant->offsets, settings), settings.dumpFolder); });
  }
  std::shared_ptr<const Program> program = cache_.programFor(graph, *variant, settings);
  std::unique_ptr<Binding> binding = lookahead_.claim(*variant, program.get());
  if (settings.policy != Policy::Never) lookahead_.expectAfter(variant);
  if (program) {
    if (settings.check) warnIfThrows("check a graph", [&] { checkProgram(graph, *variant, program, settings); });
    if (!binding) binding = std::make_unique<Binding>(program);
    if (runCompiled(graph, *variant, *binding, errors)) return;
    binding.reset();
  }
  JournalEvent event(EventKind::Fallback, variant->hopeless ? "a graph that could not be compiled ran op by op"
                                                            : "a graph that was not compiled ran op by op");
  runOpByOp(graph, live, errors);
}

void Executor::forgetPaths() {
  lookahead_.drop();
  cache_.forgetPaths();
}

}  // namespace bide
