// The OpMetas that have been learned, and what they tell of calls with other sizes.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/container/node_hash_set.h>

#include "tracer/ops/shape_rule.h"

namespace bide {

class OpMetaCache {
 public:
  using Set = absl::flat_hash_set<const OpMeta*>;

  const OpMeta* find(const CallKey& key) const;
  /// Adds an OpMeta that a run of the eager kernel has shown.
  void learn(std::unique_ptr<OpMeta> meta, const ShapePattern& pattern);
  /// Adds the call's OpMeta if a rule that has been confirmed gives it.
  bool infer(const OpCall& call, const ShapePattern& pattern);
  /// For how many other sizes such a call has been learned.
  int timesLearned(const ShapePattern& pattern) const;

  bool needsSweep() const;
  /// Drops the OpMetas that are not `kept`.
  void sweep(const Set& kept);
  /// Whether it holds too much that no sweep removes.
  bool isFull() const;

 private:
  struct Guess {
    std::optional<ShapeRule> rule;
    bool confirmed = false;
  };
  /// Points into the OpMeta that it leads to.
  struct KeyRef {
    bool operator==(const KeyRef& other) const { return *key == *other.key; }

    template <typename Hash>
    friend Hash AbslHashValue(Hash hash, KeyRef ref) {  // NOLINT(readability-identifier-naming)
      return Hash::combine(std::move(hash), *ref.key);
    }

    const CallKey* key;
  };

  void add(std::unique_ptr<OpMeta> meta);

  absl::flat_hash_map<KeyRef, std::unique_ptr<OpMeta>> metas_;
  absl::node_hash_set<ShapeClass> shapeClasses_;
  absl::flat_hash_map<ShapeClass, int> timesLearned_;
  absl::flat_hash_map<ShapeClass, Guess> guesses_;
  /// For each op that has no rule, how many shape classes it has had.
  absl::flat_hash_map<const OpInfo*, int> classCounts_;
  /// In words of keys, with a share for the rest.
  size_t addedSinceSweep_ = 0;
  size_t survivors_ = 0;
  size_t lasting_ = 0;
};

}  // namespace bide
