#include "tracer/ops/op_meta_cache.h"

namespace bide {
namespace {

/// A loop whose sizes never repeat adds entries for ever. These keep the table to about 16 MB between sweeps, and to
/// 64 MB in all.
constexpr size_t kWordsPerSweep = 2'000'000;
constexpr size_t kMaxWords = 8'000'000;
/// The numbers of an op that has no rule are constants of the graph. If they keep changing, no graph with the op would
/// come again, whereas those on either side of it do.
constexpr int kMaxClassesOfEagerOp = 256;

size_t weightOf(const OpMeta& meta) {
  constexpr size_t kFixedWords = 200;
  return kFixedWords + (4 * meta.key.words());
}

ShapeClass shapeClassOf(const OpMeta& meta, const ShapePattern& pattern) {
  ShapeClass shapeClass = pattern.layoutKey;
  std::vector<int64_t>& words = shapeClass.words;
  words.push_back(meta.philoxIncrement != 0 ? 1 : 0);
  for (const OpMeta::Result& result : meta.results) {
    words.insert(words.end(), {static_cast<int64_t>(result.layout.dtype), result.offset});
    appendLayoutKey(result.layout, words);
  }
  return shapeClass;
}

}  // namespace

const OpMeta* OpMetaCache::find(const CallKey& key) const {
  auto found = metas_.find(KeyRef{&key});
  return found != metas_.end() ? found->second.get() : nullptr;
}

void OpMetaCache::add(std::unique_ptr<OpMeta> meta) {
  addedSinceSweep_ += weightOf(*meta);
  KeyRef key{&meta->key};
  metas_.try_emplace(key, std::move(meta));
}

void OpMetaCache::learn(std::unique_ptr<OpMeta> meta, const ShapePattern& pattern) {
  auto [shapeClass, isNew] = shapeClasses_.insert(shapeClassOf(*meta, pattern));
  meta->shapeClass = &*shapeClass;
  if (isNew) lasting_ += weightOf(*meta);
  if (isNew && meta->op->alwaysFallsBack && ++classCounts_[meta->op] > kMaxClassesOfEagerOp) meta->deferrable = false;
  int& times = timesLearned_[pattern.layoutKey];
  times = std::min(times + 1, 1 << 30);
  if (meta->op->takesAnySizes) {
    auto [entry, isFirst] = guesses_.try_emplace(pattern.orderKey);
    Guess& guess = entry->second;
    if (isFirst) {
      lasting_ += weightOf(*meta);
      guess.rule = ShapeRule::infer(*meta, pattern);
    } else if (guess.rule && find(meta->key) == nullptr) {
      guess.confirmed = guess.rule->explains(*meta, pattern);
      if (!guess.confirmed) guess.rule.reset();
    }
  }
  add(std::move(meta));
}

bool OpMetaCache::infer(const OpCall& call, const ShapePattern& pattern) {
  auto found = guesses_.find(pattern.orderKey);
  if (found == guesses_.end()) return false;
  const auto& [rule, confirmed] = found->second;
  std::unique_ptr<OpMeta> meta = rule && confirmed ? rule->apply(call, pattern) : nullptr;
  if (!meta) return false;
  add(std::move(meta));
  return true;
}

int OpMetaCache::timesLearned(const ShapePattern& pattern) const {
  auto found = timesLearned_.find(pattern.layoutKey);
  return found != timesLearned_.end() ? found->second : 0;
}

bool OpMetaCache::needsSweep() const { return addedSinceSweep_ > kWordsPerSweep; }

void OpMetaCache::sweep(const Set& kept) {
  absl::erase_if(metas_, [&](const auto& entry) { return !kept.contains(entry.second.get()); });
  addedSinceSweep_ = survivors_ = 0;
  for (const auto& [key, meta] : metas_) survivors_ += weightOf(*meta);
}

bool OpMetaCache::isFull() const { return lasting_ + survivors_ > kMaxWords; }

}  // namespace bide
