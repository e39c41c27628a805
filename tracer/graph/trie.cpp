#include "tracer/graph/trie.h"

namespace bide {
namespace {

/// About 25 MB, and room for a dozen of the longest graphs.
constexpr size_t kMostNodes = 200'000;
/// Ops on long lists have long wirings.
constexpr size_t kMostWords = 4'000'000;

}  // namespace

const Signature* Trie::findSignature(const TrieNode& after, const CallKey& key) const {
  if (after.predicted != nullptr && key == after.predicted->signature->key) return after.predicted->signature;
  return signatures_.find(key);
}

TrieNode* Trie::findChild(TrieNode& parent, const Signature& signature, c10::IntArrayRef wiring) {
  TrieNode* child = parent.predicted;
  if (child == nullptr) return nullptr;
  if (child->signature->shapeClass != signature.shapeClass || !wiring.equals(child->wiring)) {
    auto found = children_.find(Edge(&parent, signature.shapeClass, Words(wiring.data(), wiring.size())));
    if (found == children_.end()) return nullptr;
    child = parent.predicted = found->second;
  }
  child->signature = &signature;
  return child;
}

TrieNode* Trie::addChild(TrieNode& parent, TrieNode child) {
  TrieNode& node = nodes_.emplace_back(std::move(child));
  node.parent = &parent;
  words_ += node.wiring.size();
  // An only child is found without the table.
  if (parent.predicted != nullptr) {
    for (TrieNode* sibling : {parent.predicted, &node})
      children_[Edge(&parent, sibling->signature->shapeClass, Words(sibling->wiring.data(), sibling->wiring.size()))] =
          sibling;
  }
  return parent.predicted = &node;
}

void Trie::sweep(SignatureTable::Set kept) {
  for (const TrieNode& node : nodes_) kept.insert(node.signature);
  signatures_.sweep(kept);
}

bool Trie::isFull() const { return nodes_.size() > kMostNodes || words_ > kMostWords || signatures_.isFull(); }

}  // namespace bide
