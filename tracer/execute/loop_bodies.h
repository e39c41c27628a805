// Serves a loop whose number of rounds keeps changing, such as a cell's over lengths, by programs for its body.
//
// Each number makes another graph, and compiling them all would seldom pay. So such a graph runs op by op, but a few
// rounds at a time are taken out of it as a small graph, which repeats and is compiled like any other.
#pragma once

#include <absl/container/flat_hash_set.h>

#include "tracer/cache/program_cache.h"
#include "tracer/cache/specialization_table.h"
#include "tracer/execute/op_by_op.h"
#include "tracer/graph/loops.h"

namespace bide {

class LoopBodies {
 public:
  /// The stretches of a graph that are rounds of such loops. They stay valid until the next call.
  std::span<const Stretch> stretchesOf(const Graph& graph);
  /// As `Shortcuts::run`.
  bool run(const Graph& graph, const Shortcuts::Task& task, const Settings& settings) BIDE_NEEDS_LOCK;
  /// Adds the OpMetas that it still needs.
  void sweep(OpMetaCache::Set& kept);
  void forgetPaths();

 private:
  class Excerpt;

  /// By a graph's last node.
  absl::flat_hash_map<const TrieNode*, std::vector<Loop>> loops_;
  /// For each loop, the different numbers of rounds that graphs have had of it.
  absl::flat_hash_map<size_t, absl::flat_hash_set<int>> roundCounts_;
  std::vector<Stretch> stretches_;
  std::unique_ptr<Trie> trie_ = std::make_unique<Trie>();
  SpecializationTable specializations_;
  /// A body is small, and serves many rounds from its first graph on.
  ProgramCache cache_{"a loop's body", /*usesBackground=*/false};
};

}  // namespace bide
