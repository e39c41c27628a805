#include "tracer/cuts.h"

#include <torch/csrc/autograd/graph_task.h>

namespace bide {
namespace {

struct Lengths {
  /// From here on, the graph ends when its first op comes round again, so that a loop falls into equal graphs.
  size_t enough;
  size_t most;
};

constexpr Lengths kInference{256, 4096};
/// A forward pass waits for its backward, since whatever autograd has saved would have to be stored at a cut.
constexpr Lengths kTraining{8192, 16384};
constexpr size_t kFewestInRound = 32;
constexpr int64_t kHeavyOnCpu = int64_t{128} << 20;
constexpr int64_t kHeavyOnGpu = int64_t{2} << 30;
constexpr int64_t kMostDeadBytesOnCpu = int64_t{192} << 20;
constexpr int64_t kMostDeadBytesOnGpu = int64_t{2} << 30;

bool inBackward() { return torch::autograd::get_current_graph_task_id() != -1; }

/// Whether the graph is the same heavy ops twice. One graph for each round leaves no odd rounds over at a read.
bool isTwoRounds(const Graph& graph, c10::Device device) {
  size_t half = graph.nodes.size() / 2;
  if (half < kFewestInRound || graph.nodes.size() % 2 != 0) return false;
  int64_t bytes = 0;
  for (size_t i = 0; i < half; ++i) {
    if (graph.nodes[i].recordedAs != graph.nodes[half + i].recordedAs) return false;
    bytes += graph.nodes[i].signature().bytesMoved;
  }
  return bytes >= (device.is_cpu() ? kHeavyOnCpu : kHeavyOnGpu);
}

}  // namespace

const char* Cuts::reasonBefore(const Graph& graph, c10::Device device, const Signature* signature,
                               Question buildsAutogradGraph) {
  if (graph.nodes.empty()) return nullptr;
  if (sawBackward_ && buildsAutogradGraph() && !inBackward()) return "a training step ended";
  Lengths lengths = tracksGradients_ ? kTraining : kInference;
  const Signature& first = graph.nodes.front().signature();
  if (signature == &first) {
    bool hasTwo = !tracksGradients_ && isTwoRounds(graph, device);
    if (hasTwo) graph.nodes[(graph.nodes.size() / 2) - 1].place->endsRound = true;
    bool hasOne = !tracksGradients_ && graph.nodes.back().place->endsRound;
    if (hasOne || hasTwo || graph.nodes.size() >= lengths.enough) return "a loop came round";
  }
  if (graph.nodes.size() >= std::max(lengths.enough, lengths.most / 2) && signature != nullptr &&
      signature->family == first.family)
    return "a loop came round with other sizes";
  if (graph.nodes.size() >= lengths.most) return "the graph reached its greatest length";

  int64_t limit = device.is_cpu() ? kMostDeadBytesOnCpu : kMostDeadBytesOnGpu;
  if (unscannedBytes_ < limit / 4) return nullptr;
  unscannedBytes_ = 0;
  int64_t dead = 0;
  for (const Buffer* buffer : graph.buffers) dead += buffer->input && !buffer->isLive() ? buffer->bytes : 0;
  return dead > limit ? "the graph held too many inputs that had been dropped" : nullptr;
}

void Cuts::note(Question buildsAutogradGraph, int64_t inputBytes) {
  sawBackward_ = sawBackward_ || inBackward();
  tracksGradients_ = tracksGradients_ || sawBackward_ || buildsAutogradGraph();
  unscannedBytes_ += inputBytes;
}

}  // namespace bide
