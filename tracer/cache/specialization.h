// The recordings that one program serves.
#pragma once

#include "runtime/run.h"
#include "tracer/cache/symbolic_offsets.h"
#include "tracer/cache/symbolic_sizes.h"

namespace bide {

/// A path of the trie with one set of live buffers, and either one shape or general sizes.
struct Variant {
  Variant(const Graph& graph, std::vector<bool> live) : live(std::move(live)), shape(graph), offsets(graph) {
    for (const Graph::Node& node : graph.nodes) path.push_back(node.place);
  }

  std::vector<const TrieNode*> path;
  std::vector<bool> live;
  Shape shape;
  Offsets offsets;
  /// If these are general, they take the place of the two above.
  Sizes sizes;
  int64_t sightings = 0;
  /// The graphs that had been flushed along its path before its first, and anywhere before its last two.
  int64_t firstSeen = 0;
  int64_t lastSeen = 0;
  int64_t seenBefore = 0;
  int compiles = 0;
  /// Why it differs from the nearest graph that was compiled, where the path does not show that.
  const char* novelty = nullptr;
  std::weak_ptr<const Program> program;
  /// It cannot be compiled, or its offsets or sizes never settle.
  bool hopeless = false;
  std::string savedIn;
  /// What was flushed after it the last time, and whether that was so the time before too.
  std::weak_ptr<Variant> successor;
  bool successorIsSteady = false;
};

/// Gives a run of the variant's program this graph's symbols, and the eager calls that go with its sizes.
inline void fitRun(Run& run, const Graph& graph, const Variant& variant) {
  run.symbols() = (variant.sizes.isGeneral() ? variant.sizes.match(graph) : variant.offsets.match(graph)).value();
  if (!variant.sizes.isGeneral()) return;
  run.ops().clear();
  for (const Graph::Node& node : graph.nodes) run.ops().push_back(node.signature().eager.get());
}

}  // namespace bide
