#include "runtime/check_schedule.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>

namespace bide {

using compiler::Plan;

CheckSchedule::CheckSchedule(const compiler::Trace& trace, const Plan& plan, std::span<const int> backwardNodes)
    : steps(plan.steps.size()), isAwaited(plan.checks.size()) {
  auto isInput = [&](size_t slot) { return slot < trace.buffers.size() && trace.buffers[slot].input; };
  Step* unawaited = nullptr;
  // For each node, the last node of the first step that checks it. The parts of a split step share that.
  absl::flat_hash_map<int, int> firstCheckers;
  for (size_t i = 0; i < steps.size(); ++i) {
    const Plan::Step& step = plan.steps[i];
    steps[i].writesInput = std::ranges::any_of(step.writes, isInput);
    if (steps[i].writesInput && unawaited != nullptr) {
      steps[i].awaits = unawaited->isAwaited = true;
      unawaited = nullptr;
    }
    const auto* launch = std::get_if<Plan::Launch>(&step.action);
    if (launch == nullptr || std::ranges::all_of(step.writes, isInput)) continue;
    for (const Plan::Word& word : launch->words) {
      if (word.kind != Plan::Word::Kind::ErrorCode ||
          std::ranges::binary_search(backwardNodes, plan.checks[word.index]))
        continue;
      // A backward pass may compute a forward op again. To await that would be to await most of the pass.
      bool isInBackward = !backwardNodes.empty() && step.lastNode >= backwardNodes.front();
      int firstChecker = firstCheckers.try_emplace(plan.checks[word.index], step.lastNode).first->second;
      if (firstChecker != step.lastNode && isInBackward) continue;
      isAwaited[word.index] = true;
      unawaited = &steps[i];
    }
  }
  if (unawaited != nullptr) unawaited->isAwaited = true;
}

}  // namespace bide
