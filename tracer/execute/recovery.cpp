#include "tracer/execute/recovery.h"

#include <c10/util/ScopeExit.h>

namespace bide {
namespace {

/// The memory of damaged inputs is left alone.
void runDespite(Damage damage, const Graph& graph, const std::vector<bool>& wanted, DeferredErrors& errors,
                const Shortcuts& shortcuts = {}) BIDE_NEEDS_LOCK {
  std::vector<c10::DataPtr> memory(graph.buffers.size());
  auto exchangeMemory = [&] {
    for (LazyStorage* buffer : graph.buffers) {
      if (!damage.inputs[buffer->index]) std::swap(buffer->memory, memory[buffer->index]);
    }
  };
  exchangeMemory();
  auto giveBack = c10::make_scope_exit(exchangeMemory);
  damage.hasFailed = [&](ThreadId thread) { return errors.hasFailed(thread); };
  OpByOpOutcome outcome = runOpByOp(graph, wanted, graph.stream.device(), memory, /*counted=*/true, damage, shortcuts);
  for (auto& [node, error] : outcome.failures) errors.add(error, graph, node);
  if (!errors.hasErrors()) return;
  for (size_t i = 0; i < wanted.size(); ++i) outcome.poisoned[i] = outcome.poisoned[i] && wanted[i];
  errors.poison(graph, outcome.poisoned);
}

/// The nodes whose checks have failed, in order.
std::vector<int> failedChecks(const Graph& graph, const Run& run) {
  std::vector<int> nodes;
  const std::vector<int>& checks = run.program().plan.checks;
  if (!checks.empty() && graph.stream.device_type() != c10::kCPU) graph.stream.synchronize();
  for (size_t check = 0; check < checks.size(); ++check) {
    if (run.errorFlags().failed(check)) nodes.push_back(checks[check]);
  }
  std::ranges::sort(nodes);
  return nodes;
}

/// Which of a plan's slots the steps that were taken have written, and which the others would.
struct Progress {
  Progress(const Run& run, bool failedHalfway) : begun(run.program().plan.slotBytes.size()), unfinished(begun.size()) {
    const compiler::Plan& plan = run.program().plan;
    for (size_t step = 0; step < plan.steps.size(); ++step) {
      // A launch is made whole or not at all, but an eager kernel can fail halfway.
      bool isHalfDone = failedHalfway && std::holds_alternative<compiler::Plan::Call>(plan.steps[step].action);
      for (int slot : plan.steps[step].writes) {
        if (step < run.stepsTaken() + (isHalfDone ? 1 : 0)) begun[slot] = true;
        if (step >= run.stepsTaken()) unfinished[slot] = true;
      }
    }
  }

  bool hasFinished(int slot) const { return slot >= 0 && begun[slot] && !unfinished[slot]; }

  std::vector<bool> begun;
  std::vector<bool> unfinished;
};

/// The buffers that the bad nodes, or what their threads did afterwards, have had a part in.
std::vector<bool> buffersAfter(const Graph& graph, std::span<const int> badNodes) {
  std::vector<int> stopped;
  for (int node = badNodes.front(); node < std::ssize(graph.nodes); ++node) {
    auto stops = [&](int bad) {
      return bad <= node && mayBeSameThread(graph.nodes[bad].thread, graph.nodes[node].thread);
    };
    if (std::ranges::any_of(badNodes, stops)) stopped.push_back(node);
  }
  return graph.dependentsOf(stopped);
}

bool needsAny(const Graph& graph, const std::vector<bool>& wanted, const std::vector<bool>& inputs) {
  std::vector<bool> needed = graph.nodesFor(wanted);
  for (size_t node = 0; node < needed.size(); ++node) {
    auto isAmong = [&](Graph::Operand operand) -> bool { return inputs[operand.buffer]; };
    if (needed[node] && std::ranges::any_of(graph.operandsOf(graph.nodes[node]), isAmong)) return true;
  }
  return false;
}

void copyView(const Graph& graph, const LazyStorage& buffer, const Layout& layout, int64_t offset, void* to,
              void* from) {
  c10::Device device = graph.stream.device();
  tensorOver(to, buffer.bytes, device, layout, offset).copy_(tensorOver(from, buffer.bytes, device, layout, offset));
}

/// Another stream or thread may be writing the elements that the graph does not.
void storeWrittenViews(const Graph& graph, const std::vector<c10::DataPtr>& copies, const std::vector<bool>& owed) {
  for (const Graph::Node& node : graph.nodes) {
    for (size_t i = 0; i < node.meta().operands.size(); ++i) {
      auto [index, offset] = graph.operandsOf(node)[i];
      const OpMeta::Operand& operand = node.meta().operands[i];
      const LazyStorage& buffer = *graph.buffers[index];
      if (operand.written && owed[index] && copies[index])
        copyView(graph, buffer, operand.layout, offset, buffer.memory.get(), copies[index].get());
    }
  }
}

/// Takes the rest of a run's steps on copies of the inputs that they write, and returns those by buffer. Nothing if
/// that fails too.
std::vector<c10::DataPtr> finishOnCopies(const Graph& graph, Run& run, const Progress& progress) {
  std::vector<c10::DataPtr> copies(graph.buffers.size());
  try {
    for (const LazyStorage* buffer : graph.buffers) {
      if (!buffer->input || !buffer->memory || !progress.unfinished[buffer->index]) continue;
      c10::DataPtr& copy = copies[buffer->index] = allocate(graph.stream.device(), buffer->bytes);
      copyView(graph, *buffer, {c10::kByte, {buffer->bytes}, {1}}, 0, copy.get(), buffer->memory.get());
      run.bind(buffer->index, copy.get());
    }
    run.ignoreChecks();
    run.advance(run.program().plan.steps.size(), graph.stream);
  } catch (const std::exception&) {
    copies.clear();
  }
  return copies;
}

}  // namespace

void runWithEagerKernels(const Graph& graph, const std::vector<bool>& live, DeferredErrors& errors,
                         const Shortcuts& shortcuts) {
  std::vector<bool> poisoned(live.size());
  for (size_t i = 0; i < live.size() && errors.isUnsettled(); ++i)
    poisoned[i] = graph.buffers[i]->input && errors.isPoisoned(graph.buffers[i]->storage()._unsafe_get_target());
  runDespite({.inputs = std::move(poisoned)}, graph, live, errors, shortcuts);
}

void recoverAfterFailure(const Graph& graph, const std::vector<bool>& live, std::unique_ptr<BoundRun> bound,
                         std::exception_ptr error, DeferredErrors& errors) {
  Run& run = bound->run;
  const compiler::Plan& plan = run.program().plan;
  std::vector<int> badNodes = failedChecks(graph, run);
  if (!badNodes.empty()) error = badIndexError(graph.nodes[badNodes.front()]);
  Progress progress(run, /*failedHalfway=*/badNodes.empty());
  std::vector<bool> isWrong = graph.dependentsOf(badNodes);
  std::vector<bool> wanted = live;
  std::vector<bool> damaged(live.size());
  std::vector<std::pair<LazyStorage*, c10::DataPtr>> finished;
  for (LazyStorage* buffer : graph.buffers) {
    int index = buffer->index;
    if (buffer->input && !buffer->memory) buffer->memory = run.reclaim(index);
    damaged[index] = buffer->input && (progress.begun[index] || (!buffer->memory && buffer->bytes != 0));
    if (progress.hasFinished(plan.results[index]) && (!isWrong[index] || buffer->input)) wanted[index] = false;
  }

  // Eager would have done these before it stopped. Op by op, they would end at the first damaged input.
  std::vector<bool> owed = badNodes.empty() ? std::vector<bool>(live.size(), true) : buffersAfter(graph, badNodes);
  for (size_t i = 0; i < owed.size(); ++i) owed[i] = !owed[i] && wanted[i] && graph.buffers[i]->written;
  std::vector<c10::DataPtr> copies;
  // Other ranks must not be sent what a bad index has spoilt.
  if (std::ranges::count(owed, true) != 0 && graph.collectives.empty() && needsAny(graph, wanted, damaged))
    copies = finishOnCopies(graph, run, progress);
  for (LazyStorage* buffer : graph.buffers) {
    int index = buffer->index;
    if (!copies.empty() && owed[index]) wanted[index] = false;
    if (live[index] && !wanted[index] && !buffer->input) finished.emplace_back(buffer, run.takeResult(index));
  }
  bound.reset();
  runDespite({.inputs = std::move(damaged), .error = error}, graph, wanted, errors);
  for (auto& [buffer, memory] : finished) buffer->memory = std::move(memory);
  if (!copies.empty()) storeWrittenViews(graph, copies, owed);
  for (int node : badNodes) errors.add(badIndexError(graph.nodes[node]), graph, node);
}

}  // namespace bide
