// When graphs are flushed, and when they are compiled.
#include "tests/unit/tracer/recording.h"
#include "tracer/cache/compile_budget.h"
#include "tracer/cache/compile_policy.h"
#include "tracer/cache/specialization_table.h"
#include "tracer/record/backward_history.h"
#include "tracer/record/flush_policy.h"

namespace bide {
namespace {

class Policies : public Recording {
 protected:
  std::string reasonBeforeNegating(const at::Tensor& x) {
    Arguments arguments{x};
    const char* reason = flushPolicy.reasonBefore(
        graph(), c10::kCPU, &metaOf(OpCall(opNamed("neg"), arguments, c10::kCPU)), [] { return false; });
    return reason != nullptr ? reason : "";
  }

  /// As at a flush of a chain of negations.
  std::shared_ptr<Specialization> find(int64_t elements, int ops, Policy policy = Policy::Auto) {
    discard();
    at::Tensor result = negate(at::ones({elements}), ops);
    return table.find(graph(), graph().liveness(), {.policy = policy}, /*interrupted=*/false);
  }

  int hitsUntilCompiled(int64_t elements, int ops) {
    constexpr int kNever = 10;
    for (int hits = 1; hits < kNever; ++hits) {
      if (compile_policy::isWorthCompiling(graph(), *find(elements, ops))) return hits;
    }
    return -1;
  }

  FlushPolicy flushPolicy;
  SpecializationTable table;
};

TEST_F(Policies, ALongGraphEndsWhenItsFirstOpComesRound) {
  at::Tensor x = negate(at::ones({4}), 255);
  EXPECT_EQ(reasonBeforeNegating(x), "");
  x = negate(x);
  EXPECT_EQ(reasonBeforeNegating(x), "a loop came round");
  EXPECT_EQ(reasonBeforeNegating(at::ones({4, 4})), "");
}

TEST_F(Policies, CompilesArePaidForByWorkUnlessTheGraphIsSteady) {
  CompileBudget budget;
  std::shared_ptr<Specialization> specialization = find(1 << 20, 100);
  auto runUnsteady = [&] { budget.earn(graph(), *specialization); };
  for (int i = 0; i < 10; ++i) runUnsteady();
  int compiles = 0;
  for (; budget.affords(graph(), *specialization); ++compiles) budget.spend(graph(), *specialization);
  EXPECT_GT(compiles, 0);
  EXPECT_LT(compiles, 30);

  specialization->isPeriodic = true;
  EXPECT_TRUE(budget.affords(graph(), *specialization));
  specialization->isPeriodic = false;
  for (int i = 0; i < 10; ++i) runUnsteady();
  EXPECT_TRUE(budget.affords(graph(), *specialization));
}

TEST_F(Policies, AForwardPassWaitsForItsBackward) {
  at::Tensor x = negate(at::ones({4}), 300);
  flushPolicy.note([] { return true; }, 0);
  EXPECT_EQ(reasonBeforeNegating(x), "");
}

TEST_F(Policies, AGraphThatNeverRepeatsEndsAtItsGreatestLength) {
  at::Tensor x = negate(record(opNamed("sin"), {at::ones({4})}), 4094);
  EXPECT_EQ(reasonBeforeNegating(x), "");
  EXPECT_EQ(reasonBeforeNegating(negate(x)), "the graph reached its greatest length");
}

TEST_F(Policies, AGraphEndsOnceItHoldsManyDroppedInputs) {
  constexpr int64_t kBytes = 200 << 20;
  at::Tensor large = at::ones({1}).new_empty({kBytes / 4});
  at::Tensor x = negate(large.slice(0, 0, 4));
  flushPolicy.note([] { return false; }, kBytes);
  EXPECT_EQ(reasonBeforeNegating(x), "");
  large.reset();
  flushPolicy.note([] { return false; }, kBytes);
  EXPECT_EQ(reasonBeforeNegating(x), "the graph held too many inputs that had been dropped");
}

TEST(ReadAfterEachOp, BeginsAfterManyLoneOpsAndEndsAtTwoInARow) {
  ReadAfterEachOp pattern;
  for (int i = 0; i < 32; ++i) {
    EXPECT_FALSE(pattern.holds());
    pattern.noteFlush(1);
  }
  pattern.noteOp();
  pattern.noteRead();
  EXPECT_TRUE(pattern.holds());
  pattern.noteOp();
  EXPECT_FALSE(pattern.holds());
}

TEST_F(Policies, ALargerGraphIsCompiledSooner) {
  EXPECT_EQ(hitsUntilCompiled(4, 1), -1);
  EXPECT_EQ(hitsUntilCompiled(4, 2), 3);
  EXPECT_EQ(hitsUntilCompiled(4, 8), 2);
  EXPECT_EQ(hitsUntilCompiled(1 << 17, 3), 2);
}

TEST_F(Policies, SizesBecomeSymbolicWhenTheyChange) {
  EXPECT_FALSE(find(5, 8)->sizes.isSymbolic());
  std::shared_ptr<Specialization> symbolic = find(6, 8);
  EXPECT_TRUE(symbolic->sizes.isSymbolic());
  EXPECT_EQ(find(7, 8), symbolic);
  EXPECT_FALSE(find(9, 8, Policy::Never)->sizes.isSymbolic());
}

TEST_F(Policies, AHeavyShapeThatKeepsComingGetsItsOwnProgram) {
  constexpr int64_t kHeavy = 1 << 19;
  find(kHeavy + 1, 8);
  for (int hit = 1; hit < 4; ++hit) EXPECT_TRUE(find(kHeavy, 8)->sizes.isSymbolic());
  EXPECT_FALSE(find(kHeavy, 8)->sizes.isSymbolic());
}

TEST_F(Policies, TheMemoryThatHastensACompileFollowsTheDevice) {
  std::shared_ptr<Specialization> step = find(512, 2);
  Graph training = graph();
  training.hasBackward = true;
  // It holds 4 KiB, and half of that is one temporary.
  EXPECT_TRUE(compile_policy::wouldSetPeakMemory(training, *step, 80 << 10));
  EXPECT_TRUE(compile_policy::wouldSetPeakMemory(training, *step, 140 << 10));
  EXPECT_FALSE(compile_policy::wouldSetPeakMemory(training, *step, 280 << 10));
  EXPECT_TRUE(compile_policy::mayFitOnlyIfCompiled(graph(), *step, 8 << 10));
  EXPECT_FALSE(compile_policy::mayFitOnlyIfCompiled(graph(), *step, 16 << 10));
  EXPECT_FALSE(compile_policy::wouldSetPeakMemory(graph(), *step, 80 << 10));
}

TEST(BackwardHistory, TriesLessOftenWhenReplaysKeepFailingAndForgets) {
  BackwardHistories histories;
  int attempts = 0;
  for (int pass = 0; pass < 200; ++pass) attempts += histories.find({1, 2}, 5)->notePass() ? 1 : 0;
  EXPECT_EQ(attempts, 5 + (3 * 2));
  int64_t region = histories.find({1, 2}, 5)->firstRegion;
  histories.clear();
  EXPECT_EQ(histories.find({1, 2}, 5)->hitCount, 0);
  EXPECT_LE(histories.find({1, 2}, 5)->firstRegion + 5, region);
}

TEST(BackwardHistory, SetsApartTheFewTasksThatKeepChanging) {
  BackwardHistory few{0, std::vector<BackwardHistory::Task>(8)};
  BackwardHistory all = few;
  for (size_t pass = 1; pass <= 3; ++pass) {
    EXPECT_FALSE(few.tasks[2].isApart);
    few.noteMiss(0, std::vector<size_t>{7, 7, pass, 7, 7, 7, 7, 7});
    all.noteMiss(0, std::vector<size_t>(8, pass));
  }
  EXPECT_TRUE(few.tasks[2].isApart);
  EXPECT_EQ(std::ranges::count_if(few.tasks, &BackwardHistory::Task::isApart), 1);
  EXPECT_EQ(std::ranges::count_if(all.tasks, &BackwardHistory::Task::isApart), 0);
}

}  // namespace
}  // namespace bide
