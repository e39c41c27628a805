// Finds the variant for a recording, and decides when sizes and offsets become symbols.
#pragma once

#include <absl/container/flat_hash_map.h>

#include "tracer/cache/specialization.h"
#include "tracer/ops/op_meta_cache.h"
#include "tracer/support/settings.h"

namespace bide {

class VariantTable {
 public:
  /// A variant that matches the graph. `interrupted` says that the graph ends only because an op was new.
  std::shared_ptr<Variant> find(const Graph& graph, const std::vector<bool>& live, const Settings& settings,
                                bool interrupted);
  /// Drops the shapes that have not come again, and adds the signatures of the others to `kept`.
  void sweep(SignatureTable::Set& kept);

 private:
  /// The variants of one path with one set of live buffers.
  struct Lineage {
    /// The latest first.
    std::vector<std::shared_ptr<Variant>> fixed;
    std::shared_ptr<Variant> general;
    std::vector<bool> live;
    int64_t sightings = 0;
    int64_t shapes = 0;
    int64_t scope = 0;
    int64_t shapesInScope = 0;
  };

  Lineage& lineageOf(const Graph& graph, const std::vector<bool>& live);
  static Variant& fixedVariantOf(const Graph& graph, Lineage& lineage, int64_t scope);
  static bool wantsGeneral(const Graph& graph, const Lineage& lineage, Policy policy, bool interrupted);
  static void generalize(const Graph& graph, Lineage& lineage);

  absl::flat_hash_map<const TrieNode*, std::vector<Lineage>> lineages_;
  size_t storedOperands_ = 0;
  int64_t clock_ = 0;
};

}  // namespace bide
