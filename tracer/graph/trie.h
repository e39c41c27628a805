// Every recording so far, as paths from one root. A repeated step only follows a path, whatever its sizes.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <deque>

#include "tracer/ops/op_meta_cache.h"
#include "tracer/support/frontend.h"

namespace bide {

/// What a repeated step reads comes first, in one line of the cache.
struct alignas(64) TrieNode {
  static constexpr int64_t kNewUnallocated = -1;
  static constexpr int64_t kNewInput = -2;

  /// The one that came here last. All that come here are of one shape class.
  const OpMeta* meta = nullptr;
  /// For each operand: its buffer's number or, if the graph has not used it before, one of the constants above.
  c10::SmallVector<int64_t, 2> operandIds;
  /// The child that came last.
  TrieNode* predicted = nullptr;
  /// The operands that share a buffer, one of them written.
  std::vector<std::pair<int, int>> aliases;
  /// Where the op was first recorded or, for the ops that errors and reports name, last.
  SourceLine source;
  TrieNode* parent = nullptr;
  /// The last child that was compiled.
  const TrieNode* compiled = nullptr;
  bool wasCompiled = false;
  /// For `RunAhead`: the last graph to come by here was one for it, and any has had a program.
  bool runsAhead = false;
  bool hasProgram = false;
  /// The path up to here is one round of a loop, and worth a graph of its own.
  bool endsRound = false;
};

class Trie {
 public:
  TrieNode* root() { return &root_; }
  OpMetaCache& metas() { return metas_; }

  /// `after` is only a hint.
  const OpMeta* findMeta(const TrieNode& after, const CallKey& key) const;
  TrieNode* findChild(TrieNode& parent, const OpMeta& meta, c10::IntArrayRef operandIds);
  TrieNode* addChild(TrieNode& parent, TrieNode child);

  void addMetasTo(OpMetaCache::Set& kept) const;
  /// Drops the OpMetas that neither a node nor `kept` holds.
  void sweep(OpMetaCache::Set kept);
  bool isFull() const;

 private:
  using Words = absl::Span<const int64_t>;
  using Edge = std::tuple<const TrieNode*, const ShapeClass*, Words>;

  TrieNode root_;
  std::deque<TrieNode> nodes_;
  absl::flat_hash_map<Edge, TrieNode*> children_;
  OpMetaCache metas_;
  size_t words_ = 0;
};

}  // namespace bide
