// Finding the loops in a graph, and taking shortcuts through them.
#include "tracer/graph/loops.h"

#include "tests/unit/tracer/recording.h"
#include "tracer/execute/op_by_op.h"

namespace bide {
namespace {

class Loops : public Recording {
 protected:
  /// Each letter is an op.
  void chain(std::string_view letters) {
    const std::map<char, const char*> kOps{{'a', "abs"}, {'c', "cos"}, {'n', "neg"}, {'s', "sin"}};
    at::Tensor x = input_;
    for (char letter : letters) results_.push_back(x = record(opNamed(kOps.at(letter)), {x}));
  }

  /// Where each begins, its period and its rounds.
  std::vector<std::array<int, 3>> loopsIn(std::string_view letters) {
    discard();
    chain(letters);
    std::vector<std::array<int, 3>> found;
    for (const Loop& loop : findLoops(graph())) found.push_back({loop.first, loop.period, loop.rounds});
    return found;
  }

  OpByOpOutcome runWith(const Shortcuts& shortcuts) {
    TracerLock lock;
    std::vector<c10::DataPtr> memory(graph().buffers.size());
    memory[0] = {graph().buffers[0]->memory.get(), c10::kCPU};
    return runOpByOp(graph(), graph().liveness(), c10::kCPU, memory, /*counted=*/false, {}, shortcuts);
  }

 private:
  at::Tensor input_ = at::ones({4});
  std::vector<at::Tensor> results_;
};

using Found = std::vector<std::array<int, 3>>;

TEST_F(Loops, NeedThreeWholeRounds) {
  EXPECT_EQ(loopsIn("ascscs"), Found{});
  EXPECT_EQ(loopsIn("ascscscsn"), (Found{{1, 2, 3}}));
}

TEST_F(Loops, AnOuterLoopHidesTheInnerOnes) {
  EXPECT_EQ(loopsIn("nnnnsnnnnsnnnns"), (Found{{0, 5, 3}}));
  EXPECT_EQ(loopsIn("nnnnsnnnns"), (Found{{0, 1, 4}, {5, 1, 4}}));
}

TEST_F(Loops, AShortcutThatDeclinesLeavesItsNodesToRunOpByOp) {
  chain("scscsc");
  std::array stretches{Stretch{2, 4}};
  std::vector<int> offered;
  auto decline = [&](const Shortcuts::Task& task) {
    offered.assign(task.nodes.begin(), task.nodes.end());
    return false;
  };
  OpByOpOutcome outcome = runWith({stretches, decline});
  EXPECT_EQ(offered, (std::vector{2, 3}));
  EXPECT_TRUE(outcome.failures.empty());
}

TEST_F(Loops, AShortcutThatFailsHalfwayLosesItsResultsAndThoseAfter) {
  chain("scscsc");
  std::array stretches{Stretch{2, 4}, Stretch{4, 6}};
  auto fail = [](const Shortcuts::Task&) -> bool { throw std::runtime_error("halfway"); };
  OpByOpOutcome outcome = runWith({stretches, fail});
  ASSERT_EQ(outcome.failures.size(), 1);
  EXPECT_EQ(outcome.failures[0].first, 2);
  EXPECT_EQ(outcome.poisoned, (std::vector{false, false, false, true, true, true, true}));
}

}  // namespace
}  // namespace bide
