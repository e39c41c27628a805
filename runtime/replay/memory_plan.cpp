#include "runtime/replay/memory_plan.h"

#include "runtime/replay/arena_layout.h"

namespace bide {

using compiler::Plan;

namespace {

/// Up to this size, blocks share their pool with losses and the like, which shift them from one step to the next.
constexpr int64_t kMaxStagedBytes = int64_t{1} << 20;
/// An arena may add this much to a run's peak, or this share of it.
constexpr int64_t kSpareBytes = int64_t{32} << 20;
constexpr int64_t kSpareDivisor = 32;
/// Past that, it leaves out the temporaries that live for more than these shares of the steps.
constexpr std::array<size_t, 2> kLifeDivisors{4, 16};

/// The most that the slots which are `counted` hold at once. That includes the inputs that the run frees.
int64_t peakOf(const Plan& plan, std::span<const int64_t> slotBytes, c10::function_ref<bool(int)> counted) {
  auto bytesOf = [&](int slot) { return counted(slot) ? std::max<int64_t>(slotBytes[slot], 0) : 0; };
  std::vector<bool> isNew(slotBytes.size());
  int64_t inputs = 0;
  int64_t held = 0;
  int64_t peak = 0;
  for (const Plan::Step& step : plan.steps) {
    forEachNewSlot(step, [&](int slot) {
      isNew[slot] = true;
      held += bytesOf(slot);
    });
    peak = std::max(peak, held);
    for (int slot : step.release) {
      held -= bytesOf(slot);
      inputs += isNew[slot] ? 0 : bytesOf(slot);
    }
  }
  return inputs + peak;
}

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
  // The arena is taken whole at the start. A backward pass that runs apart from its forward pass would then hold all
  // its gradients beside all that was saved, when it could make the ones as it frees the others.
  auto peakWith = [&](size_t longestLife) {
    place(plan, longestLife);
    return bytes + peakOf(plan, surveyedBytes, [&](int slot) { return !holds(slot); });
  };
  size_t best = SIZE_MAX;
  int64_t lowest = peakWith(best);
  int64_t inArena = peakOf(plan, surveyedBytes, [&](int slot) { return holds(slot); });
  int64_t plain = peakOf(plan, surveyedBytes, [](int) { return true; });
  // Gaps and workspaces are no reason to leave anything out.
  int64_t spare = std::max(kSpareBytes, plain / kSpareDivisor);
  int64_t enough = plain + (bytes - inArena) + spare;
  if (lowest <= enough) return;
  for (size_t divisor : kLifeDivisors) {
    size_t life = plan.steps.size() / divisor;
    if (int64_t peak = peakWith(life); lowest > enough && peak + spare < lowest) best = life, lowest = peak;
  }
  place(plan, best);
}

void MemoryPlan::place(const Plan& plan, size_t longestLife) {
  std::ranges::fill(slots, Place());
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
      if (!isResult && releasedAt[slot] - step > longestLife) return;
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
