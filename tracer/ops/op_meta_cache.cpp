#include "tracer/ops/op_meta_cache.h"

namespace bide {
namespace {

/// A loop whose sizes never repeat adds entries for ever. These keep the table to about 16 MB between sweeps, and to
/// 64 MB in all.
constexpr size_t kWordsPerSweep = 2'000'000;
constexpr size_t kMostWords = 8'000'000;

size_t weightOf(const Signature& signature) {
  constexpr size_t kFixedWords = 200;
  return kFixedWords + (4 * signature.key.words());
}

ShapeClass shapeClassOf(const Signature& signature, const Outline& outline) {
  ShapeClass shapeClass = outline.layoutKey;
  std::vector<int64_t>& words = shapeClass.words;
  words.push_back(signature.philoxIncrement != 0 ? 1 : 0);
  for (const Signature::Result& result : signature.results) {
    words.insert(words.end(), {static_cast<int64_t>(result.layout.dtype), result.offset});
    appendKind(result.layout, words);
  }
  return shapeClass;
}

}  // namespace

const Signature* SignatureTable::find(const CallKey& key) const {
  auto found = signatures_.find(KeyRef{&key});
  return found != signatures_.end() ? found->second.get() : nullptr;
}

void SignatureTable::add(std::unique_ptr<Signature> signature) {
  addedSinceSweep_ += weightOf(*signature);
  KeyRef key{&signature->key};
  signatures_.try_emplace(key, std::move(signature));
}

void SignatureTable::learn(std::unique_ptr<Signature> signature, const Outline& outline) {
  auto [shapeClass, isNew] = shapeClasses_.insert(shapeClassOf(*signature, outline));
  signature->shapeClass = &*shapeClass;
  if (isNew) lasting_ += weightOf(*signature);
  int& times = timesLearned_[outline.layoutKey];
  times = std::min(times + 1, 1 << 30);
  if (signature->op->takesAnySizes) {
    auto [entry, isFirst] = guesses_.try_emplace(outline.orderKey);
    Guess& guess = entry->second;
    if (isFirst) {
      lasting_ += weightOf(*signature);
      guess.rule = ShapeRule::infer(*signature, outline);
    } else if (guess.rule && find(signature->key) == nullptr) {
      guess.confirmed = guess.rule->explains(*signature, outline);
      if (!guess.confirmed) guess.rule.reset();
    }
  }
  add(std::move(signature));
}

bool SignatureTable::foretell(const Invocation& call, const Outline& outline) {
  auto found = guesses_.find(outline.orderKey);
  if (found == guesses_.end()) return false;
  const auto& [rule, confirmed] = found->second;
  std::unique_ptr<Signature> signature = rule && confirmed ? rule->apply(call, outline) : nullptr;
  if (!signature) return false;
  add(std::move(signature));
  return true;
}

int SignatureTable::timesLearned(const Outline& outline) const {
  auto found = timesLearned_.find(outline.layoutKey);
  return found != timesLearned_.end() ? found->second : 0;
}

bool SignatureTable::needsSweep() const { return addedSinceSweep_ > kWordsPerSweep; }

void SignatureTable::sweep(const Set& kept) {
  absl::erase_if(signatures_, [&](const auto& entry) { return !kept.contains(entry.second.get()); });
  addedSinceSweep_ = survivors_ = 0;
  for (const auto& [key, signature] : signatures_) survivors_ += weightOf(*signature);
}

bool SignatureTable::isFull() const { return lasting_ + survivors_ > kMostWords; }

}  // namespace bide
