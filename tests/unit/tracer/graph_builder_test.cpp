// Adding nodes, and finding them again in the trie.
#include "tests/unit/tracer/recording.h"

namespace bide {
namespace {

using GraphBuilding = Recording;
using Status = GraphBuilder::Status;

TEST_F(GraphBuilding, GivesARepeatedGraphTheSameTrieNodesAtAnySize) {
  negate(at::ones({4}), 2);
  const TrieNode* first = graph().nodes.back().trieNode;
  discard();
  negate(at::ones({9}), 2);
  EXPECT_EQ(graph().nodes.back().trieNode, first);
  discard();
  at::Tensor x = at::ones({4});
  negate(x);
  negate(x);
  EXPECT_NE(graph().nodes.back().trieNode, first);
}

TEST_F(GraphBuilding, RefusesAnOverlapAndLeavesNoTrace) {
  at::Tensor x = at::ones({8});
  record(opNamed("add_", "Tensor"), {x.slice(0, 0, 4), x.slice(0, 2, 6), 1});
  EXPECT_EQ(status(), Status::Refused);
  EXPECT_TRUE(graph().nodes.empty() && graph().operands.empty() && graph().buffers.empty());
  EXPECT_EQ(LazyStorage::of(storageOf(x)), nullptr);
  record(opNamed("add_", "Tensor"), {x.slice(0, 0, 4), x.slice(0, 4, 8), 1});
  EXPECT_EQ(status(), Status::Appended);
  EXPECT_TRUE(graph().buffers.at(0)->written);
}

TEST_F(GraphBuilding, ReadsAStorageAsAnyDtypeAndWritesWholeElements) {
  at::Tensor x = at::ones({8});
  negate(x);
  negate(x.view(c10::kShort));
  record(opNamed("neg_", ""), {x.view(c10::kLong)});
  EXPECT_EQ(status(), Status::Appended);
  record(opNamed("neg_", ""), {x.view(c10::kShort)});
  EXPECT_EQ(status(), Status::OtherDtype);
  EXPECT_EQ(graph().nodes.size(), 3U);
}

TEST_F(GraphBuilding, CountsOnlyWhatIsHeldAtOneTime) {
  at::Tensor result = negate(at::ones({100}), 5);
  EXPECT_EQ(graph().peakBytes(graph().liveness()), 2 * 400);
}

}  // namespace
}  // namespace bide
