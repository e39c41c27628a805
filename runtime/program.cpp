#include "runtime/program.h"

#include <absl/container/flat_hash_map.h>

#include "runtime/collective.h"
#include "runtime/cuda/cublaslt.h"

namespace bide {

using compiler::Plan;
using compiler::Trace;

namespace {

std::vector<std::shared_ptr<gpu::Function>> loadKernels(const Plan& plan, c10::DeviceIndex device) {
  std::vector<const compiler::Kernel*> kernels;
  for (const Plan::Step& step : plan.steps) {
    if (const auto* launch = std::get_if<Plan::Launch>(&step.action)) kernels.push_back(launch->kernel.get());
  }
  std::vector<std::shared_ptr<gpu::Function>> loaded = gpu::load(kernels, device);
  std::vector<std::shared_ptr<gpu::Function>> functions;
  auto next = loaded.begin();
  for (const Plan::Step& step : plan.steps) {
    functions.push_back(std::holds_alternative<Plan::Launch>(step.action) ? *next++ : nullptr);
  }
  return functions;
}

void forEachSymbol(const compiler::Size& size, c10::function_ref<void(int64_t)> visit) {
  for (const compiler::Size::Token& token : size.program) {
    if (token.kind == compiler::Size::Token::Kind::Symbol) visit(token.value);
  }
}

/// For each symbol, the first node that has it.
absl::flat_hash_map<int64_t, int> findFirstMentions(const Trace& trace) {
  absl::flat_hash_map<int64_t, int> mentions;
  for (int node = 0; node < std::ssize(trace.nodes); ++node) {
    auto note = [&](int64_t symbol) { mentions.try_emplace(symbol, node); };
    for (const auto* views : {&trace.nodes[node].operands, &trace.nodes[node].results}) {
      for (const compiler::View& view : *views) {
        forEachSymbol(view.offset, note);
        forEachSymbol(trace.buffers[view.buffer].elements, note);
        for (const compiler::Size& size : view.sizes) forEachSymbol(size, note);
        for (const compiler::Size& stride : view.strides) forEachSymbol(stride, note);
      }
    }
  }
  return mentions;
}

/// With symbols, a step must also wait for the nodes that show its accesses to be in bounds.
int lastNodeForSizes(const Plan& plan, const Plan::Step& step, const absl::flat_hash_map<int64_t, int>& mentions) {
  int last = step.lastNode;
  auto need = [&](int64_t symbol) { last = std::max(last, mentions.at(symbol)); };
  for (int slot : step.allocate) forEachSymbol(plan.slotBytes[slot], need);
  if (const auto* launch = std::get_if<Plan::Launch>(&step.action)) {
    forEachSymbol(launch->kernel->tasks, need);
    for (const Plan::Word& word : launch->words) {
      if (word.kind == Plan::Word::Kind::Symbol) need(word.index);
    }
  }
  return last;
}

std::vector<int> countNodesNeeded(const Trace& trace, const Plan& plan) {
  absl::flat_hash_map<int64_t, int> mentions = findFirstMentions(trace);
  auto nodeCount = static_cast<int>(trace.nodes.size());
  // The nodes that use each input, the latest first.
  std::vector<std::vector<int>> users(plan.slotBytes.size());
  std::vector<int> nodeOfScalar(trace.scalars.size());
  for (int node = nodeCount - 1; node >= 0; --node) {
    for (const compiler::View& view : trace.nodes[node].operands) {
      if (trace.buffers[view.buffer].input) users[view.buffer].push_back(node);
    }
    size_t end = node + 1 < nodeCount ? trace.nodes[node + 1].firstScalar : trace.scalars.size();
    for (size_t scalar = trace.nodes[node].firstScalar; scalar < end; ++scalar) nodeOfScalar[scalar] = node;
  }
  std::vector<int> needed;
  int last = -1;
  for (const Plan::Step& step : plan.steps) {
    // Having seen an input is not enough: the wait for another stream that guards the next read may be still to come.
    step.forEachSlot([&](int slot) {
      if (users[slot].empty()) return;
      auto latest = std::ranges::lower_bound(users[slot], step.lastNode, std::greater());
      last = std::max(last, latest != users[slot].end() ? *latest : users[slot].back());
    });
    if (const auto* launch = std::get_if<Plan::Launch>(&step.action)) {
      for (const Plan::Word& word : launch->words) {
        if (word.kind == Plan::Word::Kind::Scalar) last = std::max(last, nodeOfScalar[word.index]);
        if (word.kind == Plan::Word::Kind::ErrorCode) last = std::max(last, plan.checks[word.index]);
      }
    } else if (const auto* call = std::get_if<Plan::Call>(&step.action)) {
      last = std::max(last, call->node);
    }
    if (!mentions.empty()) last = std::max(last, lastNodeForSizes(plan, step, mentions));
    needed.push_back(last + 1);
  }
  return needed;
}

std::vector<std::pair<size_t, int>> findEarlyResults(const Trace& trace, const Plan& plan,
                                                     const std::map<size_t, size_t>& dueSteps) {
  // Each costs a run an event, and a read of it a second stream.
  constexpr int64_t kMaxBytes = 64;
  constexpr size_t kMaxResults = 8;
  constexpr size_t kMinStepsLeft = 8;
  std::vector<size_t> lastWrite(plan.slotBytes.size(), plan.steps.size());
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    auto due = dueSteps.find(step);
    for (int slot : plan.steps[step].writes) lastWrite[slot] = due != dueSteps.end() ? due->second : step;
  }
  std::vector<std::pair<size_t, int>> results;
  for (int buffer = 0; buffer < std::ssize(plan.results); ++buffer) {
    int slot = plan.results[buffer];
    if (slot < 0 || trace.buffers[buffer].input || lastWrite[slot] + kMinStepsLeft >= plan.steps.size()) continue;
    const compiler::Size& bytes = plan.slotBytes[slot];
    if (bytes.program.empty() && bytes.evaluate({}) <= kMaxBytes) results.emplace_back(lastWrite[slot], buffer);
  }
  std::ranges::sort(results);
  results.resize(std::min(results.size(), kMaxResults));
  return results;
}

}  // namespace

Program::Program(const Trace& trace, Plan compiled, std::span<const std::shared_ptr<const EagerOp>> ops,
                 const compiler::Target& target, c10::Device device, std::span<const int> backwardChecks)
    : target(target),
      device(device),
      plan(std::move(compiled)),
      scalarCount(trace.scalars.size()),
      dueSteps(scheduleCollectives(plan, [&](int node) { return ops[node]->isCollective; })),
      checks(trace, plan, backwardChecks),
      firstInputWrite(std::ranges::find_if(checks.steps, &CheckSchedule::Step::writesInput) - checks.steps.begin()),
      nodesNeeded(countNodesNeeded(trace, plan)) {
  for (size_t i = 0; i < ops.size(); ++i) {
    bool isMatmul = device.is_cuda() && !trace.nodes[i].opaque && isPlainMatmul(*ops[i]);
    nodes.push_back({ops[i], trace.nodes[i].firstScalar, isMatmul});
  }
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    const auto* call = std::get_if<Plan::Call>(&plan.steps[step].action);
    if (call == nullptr || ops[call->node]->callsLibrary || ops[call->node]->isCollective) continue;
    fallbacks.push_back(call->node);
    if (ops[call->node]->isForeign) firstInputWrite = std::min(firstInputWrite, step);
  }
  std::vector<const EagerOp*> calls;
  calls.reserve(ops.size());
  for (const auto& op : ops) calls.push_back(op.get());
  mixesSettings = differInSettings(calls);
  if (device.is_cuda()) earlyResults = findEarlyResults(trace, plan, dueSteps);
  if (device.is_cuda()) functions = loadKernels(plan, device.index());
  count(plan.fromDisk ? Metric::DiskCacheHits : Metric::Compiles);
  count(Metric::DiskCacheHits, plan.kernelsFromDisk);
  count(Metric::KernelsCompiled, plan.kernelsCompiled);
}

}  // namespace bide
