#include "tracer/graph/trie.h"

namespace bide {
namespace {

/// About 25 MB, and room for a dozen of the longest graphs.
constexpr size_t kMaxNodes = 200'000;
/// Ops on long lists have many operand ids.
constexpr size_t kMaxWords = 4'000'000;

}  // namespace

const OpMeta* Trie::findMeta(const TrieNode& after, const CallKey& key) const {
  if (after.predicted != nullptr && key == after.predicted->meta->key) return after.predicted->meta;
  return metas_.find(key);
}

TrieNode* Trie::findChild(TrieNode& parent, const OpMeta& meta, c10::IntArrayRef operandIds) {
  TrieNode* child = parent.predicted;
  if (child == nullptr) return nullptr;
  if (child->meta->shapeClass != meta.shapeClass || !operandIds.equals(child->operandIds)) {
    auto found = children_.find(Edge(&parent, meta.shapeClass, Words(operandIds.data(), operandIds.size())));
    if (found == children_.end()) return nullptr;
    child = parent.predicted = found->second;
  }
  child->meta = &meta;
  return child;
}

TrieNode* Trie::addChild(TrieNode& parent, TrieNode child) {
  TrieNode& node = nodes_.emplace_back(std::move(child));
  node.parent = &parent;
  words_ += node.operandIds.size();
  // An only child is found without the table.
  if (parent.predicted != nullptr) {
    for (TrieNode* sibling : {parent.predicted, &node})
      children_[Edge(&parent, sibling->meta->shapeClass,
                     Words(sibling->operandIds.data(), sibling->operandIds.size()))] = sibling;
  }
  return parent.predicted = &node;
}

void Trie::addMetasTo(OpMetaCache::Set& kept) const {
  for (const TrieNode& node : nodes_) kept.insert(node.meta);
}

void Trie::sweep(OpMetaCache::Set kept) {
  addMetasTo(kept);
  metas_.sweep(kept);
}

bool Trie::isFull() const { return nodes_.size() > kMaxNodes || words_ > kMaxWords || metas_.isFull(); }

}  // namespace bide
