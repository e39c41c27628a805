// Where a run waits for its checks, and where its temporaries lie.
#include <gtest/gtest.h>

#include <random>

#include "runtime/check_schedule.h"
#include "runtime/replay/arena_layout.h"
#include "runtime/replay/memory_plan.h"

namespace bide {
namespace {

using compiler::Plan;

/// Three steps have the check of node 0, and a fourth updates the input.
CheckSchedule scheduleWith(std::vector<int> backwardNodes) {
  compiler::Trace trace{.buffers = {{.dtype = compiler::DType::Float32, .elements = 1, .input = true}}};
  Plan plan{.checks = {0}};
  for (int node : {0, 1, 2}) {
    Plan::Launch launch{.words = {{.kind = Plan::Word::Kind::ErrorCode, .index = 0}}};
    plan.steps.push_back({.action = launch, .writes = {node + 1}, .lastNode = node});
  }
  plan.steps.push_back({.action = Plan::Launch(), .writes = {0}, .lastNode = 3});
  return {trace, plan, backwardNodes};
}

TEST(CheckSchedule, AnUpdateAwaitsEveryPartOfAForwardCheck) {
  CheckSchedule schedule = scheduleWith({});
  EXPECT_TRUE(schedule.steps[2].isAwaited);
  EXPECT_TRUE(schedule.steps[3].awaits);
}

TEST(CheckSchedule, AnUpdateDoesNotAwaitWhatTheBackwardPassComputesAgain) {
  CheckSchedule schedule = scheduleWith({2});
  EXPECT_TRUE(schedule.steps[1].isAwaited);
  EXPECT_FALSE(schedule.steps[2].isAwaited);
  EXPECT_TRUE(schedule.steps[3].awaits);
}

TEST(CheckSchedule, AnUpdateAwaitsEveryPartOfASplitStep) {
  compiler::Trace trace{.buffers = {{.dtype = compiler::DType::Float32, .elements = 1, .input = true}}};
  Plan plan{.checks = {0}};
  Plan::Launch launch{.words = {{.kind = Plan::Word::Kind::ErrorCode, .index = 0}}};
  for (int part : {1, 2}) plan.steps.push_back({.action = launch, .writes = {part}, .lastNode = 2});
  plan.steps.push_back({.action = Plan::Launch(), .writes = {0}, .lastNode = 3});
  EXPECT_TRUE(CheckSchedule(trace, plan, std::vector{2}).steps[1].isAwaited);
}

constexpr int kLayers = 32;
constexpr int64_t kLayerBytes = 16 << 20;

/// Each step reads a saved input, needs scratch memory, and makes a gradient that lasts until the last step.
MemoryPlan planBackwardPass(bool freesInputs) {
  Plan plan{.slotBytes = std::vector<compiler::Size>(size_t{3} * kLayers, kLayerBytes)};
  Plan::Step last{.action = Plan::Launch()};
  for (int input = 0; input < kLayers; ++input) {
    plan.steps.push_back(
        {.allocate = {kLayers + input, (2 * kLayers) + input}, .action = Plan::Launch(), .release = {kLayers + input}});
    if (freesInputs) plan.steps.back().release.push_back(input);
    last.release.push_back((2 * kLayers) + input);
  }
  plan.steps.push_back(last);
  return {plan,
          {.slotBytes = std::vector<int64_t>(plan.slotBytes.size(), kLayerBytes),
           .allocations = std::vector<std::vector<CallAllocation>>(plan.steps.size())}};
}

TEST(MemoryPlan, LeavesOutWhatCanTakeThePlaceOfFreedInputs) {
  EXPECT_EQ(planBackwardPass(/*freesInputs=*/false).bytes, (kLayers + 1) * kLayerBytes);
  MemoryPlan memory = planBackwardPass(/*freesInputs=*/true);
  EXPECT_LE(memory.bytes, 3 * kLayerBytes);
  EXPECT_TRUE(memory.holds(kLayers));
  EXPECT_FALSE(memory.holds(2 * kLayers));
}

TEST(ArenaLayout, BlocksThatLiveTogetherLieApart) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<ArenaLayout::Block> blocks;
  int64_t sum = 0;
  for (int i = 0; i < 200; ++i) {
    size_t first = random() % 100;
    blocks.push_back({static_cast<int64_t>(1 + (random() % 5000)), first, first + (random() % 10)});
    sum += blocks.back().bytes;
  }
  ArenaLayout layout(blocks);
  EXPECT_LT(layout.bytes, sum / 4);
  for (size_t i = 0; i < blocks.size(); ++i) {
    EXPECT_EQ(layout.offsets[i] % ArenaLayout::kAlignment, 0);
    EXPECT_LE(layout.offsets[i] + blocks[i].bytes, layout.bytes);
    for (size_t j = 0; j < i; ++j) {
      bool liveTogether = blocks[i].first <= blocks[j].last && blocks[j].first <= blocks[i].last;
      bool overlap = layout.offsets[i] < layout.offsets[j] + blocks[j].bytes &&
                     layout.offsets[j] < layout.offsets[i] + blocks[i].bytes;
      EXPECT_FALSE(liveTogether && overlap) << i << " and " << j;
    }
  }
}

}  // namespace
}  // namespace bide
