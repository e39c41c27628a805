#include "tracer/cache/compile_policy.h"

#include <absl/container/flat_hash_set.h>

#include <bit>

namespace bide::compile_policy {
namespace {

/// A single op has nothing to fuse with.
constexpr size_t kMinNodes = 2;
/// A graph with this many ops or bytes gains enough to be compiled when it first repeats. Others have to come again.
constexpr size_t kManyNodes = 8;
constexpr double kManyBytes = 1 << 20;
/// What eager's kernels move in the time that one kernel takes to compile.
constexpr double kBytesPerCompileOnCpu = 1e9;
constexpr double kBytesPerCompileOnGpu = 1e11;
/// A step that needs this share of the device's memory for its results, or so many bytes, is likely to set the
/// process's peak.
constexpr int64_t kPeakShareDivisor = 16;
constexpr int64_t kAlwaysLargeBytes = int64_t{2} << 30;
/// One temporary counts for this many of its size.
constexpr int64_t kTemporariesAtOnce = 4;

/// Kernels for fixed sizes are faster, but only by enough to notice if the graph moves this much.
constexpr double kHeavyBytes = 16 << 20;
/// Such a shape has to make up a quarter of its path's graphs, and to come more often the longer it takes to compile.
constexpr int64_t kShapeShareDivisor = 4;
constexpr int64_t kMinOwnHits = 4;
constexpr int64_t kNodesPerOwnHit = 16;

/// Under `always`, shapes that change only from one scope to the next are more likely to be unrelated programs.
constexpr int64_t kShapesAcrossScopes = 4;
/// While a network's ops are learned, each of its layers ends the same short graph with other sizes.
constexpr int64_t kShapesOfFragment = 32;
/// A loop that has its program is not held up for one short batch.
constexpr int64_t kShapesOfServedLoop = 3;

/// The bytes that eager's kernels would move, library calls apart.
double bytesMovedBy(const Graph& graph) {
  double bytes = 0;
  for (const Graph::Node& node : graph.nodes) {
    if (!node.meta().op->library) bytes += static_cast<double>(node.meta().bytesMoved);
  }
  return bytes;
}

/// Op by op it would be whole, where a program never stores it, or only a part at a time.
int64_t largestTemporary(const Graph& graph, const std::vector<bool>& live) {
  int64_t largest = 0;
  for (const LazyStorage* buffer : graph.buffers)
    largest = std::max(largest, buffer->input || live[buffer->index] ? 0 : buffer->bytes);
  return largest;
}

}  // namespace

int hitsToCompile(const Graph& graph) {
  return graph.nodes.size() >= kManyNodes || bytesMovedBy(graph) >= kManyBytes ? 2 : 3;
}

bool isWorthCompiling(const Graph& graph, const Specialization& specialization) {
  if (graph.nodes.size() < kMinNodes) return false;
  if (specialization.sizes.isSymbolic() || specialization.hitCount >= hitsToCompile(graph)) return true;
  double bytes = bytesMovedBy(graph);
  double bytesPerCompile = graph.stream.device_type() == c10::kCPU ? kBytesPerCompileOnCpu : kBytesPerCompileOnGpu;
  if (bytes < bytesPerCompile) return false;
  // Fusion leaves fewer kernels than there are distinct calls.
  absl::flat_hash_set<const OpMeta*> distinct;
  for (const Graph::Node& node : graph.nodes) distinct.insert(&node.meta());
  return bytes > bytesPerCompile * static_cast<double>(distinct.size());
}

bool wouldSetPeakMemory(const Graph& graph, const Specialization& specialization, int64_t capacity) {
  // A compiled training step needs about half the memory, which is no use if the first steps need all of it.
  // The capacity is rounded so that cards of one kind agree, whatever their drivers keep back.
  auto threshold = static_cast<int64_t>(std::bit_floor<uint64_t>(capacity)) / kPeakShareDivisor;
  threshold = std::min(threshold, kAlwaysLargeBytes);
  return graph.hasBackward && specialization.recompileReason == nullptr &&
         (graph.peakBytes(specialization.live) >= threshold ||
          largestTemporary(graph, specialization.live) * kTemporariesAtOnce >= threshold);
}

bool mayFitOnlyIfCompiled(const Graph& graph, const Specialization& specialization, int64_t capacity) {
  auto threshold = static_cast<int64_t>(std::bit_floor<uint64_t>(capacity)) / 2;
  return graph.bytes >= threshold && graph.peakBytes(specialization.live) >= threshold &&
         (graph.hasBackward || largestTemporary(graph, specialization.live) * kTemporariesAtOnce >= threshold);
}

bool wantsSymbolicSizes(const Graph& graph, const ShapeHistory& history, Policy policy) {
  if (policy == Policy::Always) return history.shapesInScope >= 2 || history.shapes >= kShapesAcrossScopes;
  if (graph.nodes.size() < kMinNodes) return false;
  if (history.interrupted) return history.shapes >= kShapesOfFragment;
  return history.shapes >= (history.hasProgram ? kShapesOfServedLoop : hitsToCompile(graph));
}

bool deservesOwnProgram(const Graph& graph, const Specialization& specialization, int64_t hitsOfPath) {
  return specialization.hitCount >= std::max(kMinOwnHits, std::ssize(graph.nodes) / kNodesPerOwnHit) &&
         specialization.hitCount * kShapeShareDivisor > hitsOfPath - specialization.firstSeen &&
         bytesMovedBy(graph) >= kHeavyBytes;
}

}  // namespace bide::compile_policy
