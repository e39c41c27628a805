#include "tracer/trie.h"

namespace bide {
namespace {

constexpr size_t kMostNodes = 200'000;
constexpr size_t kMostSignatures = 8192;
/// Ops on long lists have long keys.
constexpr size_t kMostWords = 4'000'000;

}  // namespace

const Signature* Trie::findSignature(const TrieNode& after, c10::IntArrayRef key) const {
  if (after.predicted != nullptr && key.equals(after.predicted->signature->key)) return after.predicted->signature;
  auto found = signatures_.find(Words(key.data(), key.size()));
  return found != signatures_.end() ? found->second.get() : nullptr;
}

void Trie::addSignature(std::unique_ptr<Signature> signature) {
  Words key = signature->key;
  words_ += key.size();
  signatures_.try_emplace(key, std::move(signature));
}

TrieNode* Trie::findChild(TrieNode& parent, const Signature& signature, c10::IntArrayRef wiring) {
  TrieNode* predicted = parent.predicted;
  if (predicted != nullptr && predicted->signature == &signature && wiring.equals(predicted->wiring)) return predicted;
  auto found = children_.find(Edge(&parent, &signature, Words(wiring.data(), wiring.size())));
  return found != children_.end() ? parent.predicted = found->second : nullptr;
}

TrieNode* Trie::addChild(TrieNode& parent, TrieNode child) {
  TrieNode& node = nodes_.emplace_back(std::move(child));
  node.parent = &parent;
  words_ += node.wiring.size();
  children_[Edge(&parent, node.signature, Words(node.wiring.data(), node.wiring.size()))] = &node;
  return parent.predicted = &node;
}

bool Trie::isFull() const {
  return nodes_.size() > kMostNodes || signatures_.size() > kMostSignatures || words_ > kMostWords;
}

}  // namespace bide
