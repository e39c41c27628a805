// The recordings that one program serves.
#pragma once

#include "runtime/run.h"
#include "tracer/cache/symbolic_offsets.h"
#include "tracer/cache/symbolic_sizes.h"

namespace bide {

class BackgroundCompile;

/// A path of the trie with one set of live buffers, and either one shape or symbolic sizes.
struct Specialization {
  Specialization(const Graph& graph, std::vector<bool> live) : live(std::move(live)), shape(graph), offsets(graph) {
    for (const Graph::Node& node : graph.nodes) path.push_back(node.trieNode);
  }

  std::vector<const TrieNode*> path;
  std::vector<bool> live;
  Shape shape;
  SymbolicOffsets offsets;
  /// If these are symbolic, `shape` and `offsets` are not used.
  SymbolicSizes sizes;
  int64_t hitCount = 0;
  /// How many graphs had been flushed along its path before its first hit.
  int64_t firstSeen = 0;
  /// How many had been flushed in all at its last hit, and at the one before.
  int64_t lastSeen = 0;
  int64_t seenBefore = 0;
  /// The table's hash of the paths that had been flushed by then.
  uint64_t pathsAtLast = 0;
  uint64_t pathsBefore = 0;
  /// Whether its last three hits were evenly spaced, and not by chance.
  bool isPeriodic = false;
  /// The `CompileBudget`'s estimates.
  double secondsToRun = 0;
  double secondsRun = 0;
  double secondsCharged = 0;
  /// Of its nodes, those that programs for the bodies of loops have served the last time.
  double shareInBodies = 0;
  int compiles = 0;
  /// Why it differs from the nearest graph that was compiled, where the path does not show that.
  const char* recompileReason = nullptr;
  std::weak_ptr<const Program> program;
  std::shared_ptr<const BackgroundCompile> compiling;
  /// It cannot be compiled, or its offsets or sizes keep changing in new ways.
  bool uncompilable = false;
  std::string savedIn;
  /// How often it came in a row the last time, what came after that, and whether both were so the time before too.
  int64_t streak = 0;
  std::weak_ptr<Specialization> successor;
  bool successorIsSteady = false;
};

/// Gives a run of the specialization's program this graph's symbols, and the eager calls that go with its sizes.
inline void fitRun(Run& run, const Graph& graph, const Specialization& specialization) {
  run.symbols() =
      (specialization.sizes.isSymbolic() ? specialization.sizes.match(graph) : specialization.offsets.match(graph))
          .value();
  if (!specialization.sizes.isSymbolic()) return;
  run.ops().clear();
  for (const Graph::Node& node : graph.nodes) run.ops().push_back(node.meta().eager.get());
}

}  // namespace bide
