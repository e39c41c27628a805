// Finds the specialization for a recording, and decides when sizes and offsets become symbols.
#pragma once

#include <absl/container/flat_hash_map.h>

#include "tracer/cache/specialization.h"
#include "tracer/ops/op_meta_cache.h"
#include "tracer/support/settings.h"

namespace bide {

class SpecializationTable {
 public:
  /// Counts a few small buffers more as live, if steps along this path keep them now and then. All of those steps
  /// then share a program, which an early launch cannot guess wrong.
  void widen(const Graph& graph, std::vector<bool>& live) const;
  /// A specialization that matches the graph. `interrupted` says that the graph ends only because an op was new.
  std::shared_ptr<Specialization> find(const Graph& graph, const std::vector<bool>& live, const Settings& settings,
                                       bool interrupted);
  /// Drops the shapes that have not come again, and adds the OpMetas of the others to `kept`.
  void sweep(OpMetaCache::Set& kept);

 private:
  /// The specializations of one path with one set of live buffers.
  struct SpecializationSet {
    /// The latest first.
    std::vector<std::shared_ptr<Specialization>> fixed;
    std::shared_ptr<Specialization> symbolic;
    std::vector<bool> live;
    int64_t hitCount = 0;
    int64_t shapes = 0;
    int64_t scope = 0;
    int64_t shapesInScope = 0;
  };

  SpecializationSet& setOf(const Graph& graph, const std::vector<bool>& live);
  static Specialization& fixedSpecializationOf(const Graph& graph, SpecializationSet& set, int64_t scope);
  static bool wantsSymbolic(const Graph& graph, const SpecializationSet& set, Policy policy, bool interrupted);
  static void generalize(const Graph& graph, SpecializationSet& set);

  absl::flat_hash_map<const TrieNode*, std::vector<SpecializationSet>> sets_;
  size_t storedOperands_ = 0;
  int64_t clock_ = 0;
  /// A sum over all graphs, so that a difference stands for the paths between two of them.
  uint64_t paths_ = 0;
};

}  // namespace bide
