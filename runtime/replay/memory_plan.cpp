#include "runtime/replay/memory_plan.h"

#include "runtime/replay/arena_layout.h"

namespace bide {

using compiler::Plan;

namespace {

/// Up to this size, blocks share their pool with losses and the like, which shift them from one step to the next.
constexpr int64_t kMaxStagedBytes = int64_t{1} << 20;

}  // namespace

void forEachNewSlot(const Plan::Step& step, c10::function_ref<void(int)> visit) {
  for (int slot : step.allocate) visit(slot);
  if (const auto* call = std::get_if<Plan::Call>(&step.action)) {
    for (const compiler::View& view : call->results) visit(view.buffer);
  }
}

MemoryPlan::MemoryPlan(const Plan& plan, Survey survey)
    : slots(plan.slotBytes.size()),
      surveyedBytes(std::move(survey.slotBytes)),
      allocations(std::move(survey.allocations)),
      workspaces(plan.steps.size()) {
  std::vector<size_t> releasedAt(slots.size(), SIZE_MAX);
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    for (int slot : plan.steps[step].release) releasedAt[slot] = step;
  }
  std::vector<ArenaLayout::Block> blocks;
  std::vector<int64_t*> offsets;
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    forEachNewSlot(plan.steps[step], [&](int slot) {
      int64_t size = surveyedBytes[slot];
      bool isResult = releasedAt[slot] == SIZE_MAX;
      bool isCalls = std::ranges::count(plan.steps[step].allocate, slot) == 0;
      if (size <= 0 || (isResult && (!isCalls || size > kMaxStagedBytes))) return;
      slots[slot] = {.bytes = size, .isStaging = isResult};
      blocks.push_back({size, step, isResult ? step : releasedAt[slot]});
      offsets.push_back(&slots[slot].offset);
    });
    if (int64_t size = workspaceBytes(allocations[step]); size != 0) {
      blocks.push_back({size, step, step});
      offsets.push_back(&workspaces[step]);
    }
  }
  ArenaLayout layout(blocks);
  for (size_t i = 0; i < offsets.size(); ++i) *offsets[i] = layout.offsets[i];
  bytes = std::max(layout.bytes, ArenaLayout::kAlignment);
}

}  // namespace bide
