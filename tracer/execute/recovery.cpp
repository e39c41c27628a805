#include "tracer/execute/recovery.h"

#include <c10/util/ScopeExit.h>

#include "tracer/execute/op_by_op.h"

namespace bide {
namespace {

/// The memory of damaged inputs is left alone.
void runDespite(Damage damage, const Graph& graph, const std::vector<bool>& wanted,
                DeferredErrors& errors) BIDE_NEEDS_LOCK {
  std::vector<c10::DataPtr> memory(graph.buffers.size());
  auto exchangeMemory = [&] {
    for (LazyStorage* buffer : graph.buffers) {
      if (!damage.inputs[buffer->index]) std::swap(buffer->memory, memory[buffer->index]);
    }
  };
  exchangeMemory();
  auto giveBack = c10::make_scope_exit(exchangeMemory);
  damage.hasFailed = [&](ThreadId thread) { return errors.hasFailed(thread); };
  OpByOpOutcome outcome = runOpByOp(graph, wanted, graph.stream.device(), memory, /*counted=*/true, damage);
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

}  // namespace

void runWithEagerKernels(const Graph& graph, const std::vector<bool>& live, DeferredErrors& errors) {
  std::vector<bool> poisoned(live.size());
  for (size_t i = 0; i < live.size() && errors.isUnsettled(); ++i)
    poisoned[i] = graph.buffers[i]->input && errors.isPoisoned(graph.buffers[i]->storage()._unsafe_get_target());
  runDespite({.inputs = std::move(poisoned)}, graph, live, errors);
}

void recoverAfterFailure(const Graph& graph, const std::vector<bool>& live, std::unique_ptr<BoundRun> bound,
                         std::exception_ptr error, DeferredErrors& errors) {
  Run& run = bound->run;
  const compiler::Plan& plan = run.program().plan;
  std::vector<int> badNodes = failedChecks(graph, run);
  if (!badNodes.empty()) error = badIndexError(graph.nodes[badNodes.front()]);
  std::vector<bool> begun(plan.slotBytes.size());
  std::vector<bool> unfinished(plan.slotBytes.size());
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    // A launch is made whole or not at all, but an eager kernel can fail halfway.
    bool failedHalfway = badNodes.empty() && std::holds_alternative<compiler::Plan::Call>(plan.steps[step].action);
    for (int slot : plan.steps[step].writes) {
      if (step < run.stepsTaken() + (failedHalfway ? 1 : 0)) begun[slot] = true;
      if (step >= run.stepsTaken()) unfinished[slot] = true;
    }
  }

  std::vector<bool> isWrong = graph.dependentsOf(badNodes);
  std::vector<bool> wanted = live;
  std::vector<bool> damaged(live.size());
  std::vector<std::pair<LazyStorage*, c10::DataPtr>> finished;
  for (LazyStorage* buffer : graph.buffers) {
    int index = buffer->index;
    if (buffer->input && !buffer->memory) buffer->memory = run.reclaim(index);
    damaged[index] = buffer->input && (begun[index] || (!buffer->memory && buffer->bytes != 0));
    int slot = plan.results[index];
    if (slot < 0 || !begun[slot] || unfinished[slot] || (isWrong[index] && !buffer->input)) continue;
    wanted[index] = false;
    if (!buffer->input) finished.emplace_back(buffer, run.takeResult(index));
  }
  bound.reset();
  runDespite({.inputs = std::move(damaged), .error = error}, graph, wanted, errors);
  for (auto& [buffer, memory] : finished) buffer->memory = std::move(memory);
  for (int node : badNodes) errors.add(badIndexError(graph.nodes[node]), graph, node);
}

}  // namespace bide
