// When `auto` compiles a graph, and when it makes sizes symbolic. Compiling can change the last bits of a result, so
// these look at the graph, its counts and the device, and never at a clock or the disk cache.
#pragma once

#include "tracer/cache/specialization.h"
#include "tracer/support/settings.h"

namespace bide::compile_policy {

/// A graph that has come this often is part of a steady loop.
inline constexpr int64_t kSteadyHits = 32;
/// After this many compiles, a graph's offsets or sizes are taken never to stop changing in new ways.
inline constexpr int kMaxRecompiles = 8;
/// How many graphs may be compiled at first sight to save memory, before a training loop is steady.
inline constexpr int kMaxSpeculativeCompiles = 4;

/// What is known of a path when a graph along it has no program for its own sizes.
struct ShapeHistory {
  /// The distinct shapes that the path has had, and how often they changed in the open scope.
  int64_t shapes;
  int64_t shapesInScope;
  /// Whether one of them has been compiled.
  bool hasProgram;
  /// The graph ends only because the next op had to be learned.
  bool interrupted;
};

/// How often a graph has to come to be compiled.
int hitsToCompile(const Graph& graph);
bool isWorthCompiling(const Graph& graph, const Specialization& specialization);
/// Whether a training step would need so much of the device's `capacity` op by op that it had better be compiled now.
bool wouldSetPeakMemory(const Graph& graph, const Specialization& specialization, int64_t capacity);
/// Whether it would need so much that it is always compiled. A batch size that fits once then fits every time.
bool mayFitOnlyIfCompiled(const Graph& graph, const Specialization& specialization, int64_t capacity);

/// For a shape that is seen for the first time, on a path that has had others.
bool wantsSymbolicSizes(const Graph& graph, const ShapeHistory& history, Policy policy);
/// Whether a shape that a program with symbolic sizes serves should have a program for its own sizes.
bool deservesOwnProgram(const Graph& graph, const Specialization& specialization, int64_t hitsOfPath);

}  // namespace bide::compile_policy
