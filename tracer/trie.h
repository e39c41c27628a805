// Every recording so far, as paths from one root. A repeated step only follows a path.
#pragma once

#include <deque>

#include "tracer/language.h"
#include "tracer/signature.h"

namespace bide {

struct TrieNode {
  const TrieNode* parent = nullptr;
  const Signature* signature = nullptr;
  /// For each operand: its buffer's number or, if the graph has not used it before, a negative code for its kind and
  /// size.
  c10::SmallVector<int64_t, 3> wiring;
  /// The operands that share a buffer, one of them written.
  std::vector<std::pair<int, int>> aliases;
  /// Where the op was first recorded or, for the ops that errors and reports name, last.
  SourceLine source;
  /// The child that came last.
  TrieNode* predicted = nullptr;
};

class Trie {
 public:
  TrieNode* root() { return &root_; }

  /// `after` is only a hint.
  const Signature* findSignature(const TrieNode& after, c10::IntArrayRef key) const;
  void addSignature(std::unique_ptr<Signature> signature);

  TrieNode* findChild(TrieNode& parent, const Signature& signature, c10::IntArrayRef wiring);
  TrieNode* addChild(TrieNode& parent, TrieNode child);

  bool isFull() const;

 private:
  using Words = absl::Span<const int64_t>;
  using Edge = std::tuple<const TrieNode*, const Signature*, Words>;

  TrieNode root_;
  std::deque<TrieNode> nodes_;
  absl::flat_hash_map<Edge, TrieNode*> children_;
  absl::flat_hash_map<Words, std::unique_ptr<Signature>> signatures_;
  size_t words_ = 0;
};

}  // namespace bide
