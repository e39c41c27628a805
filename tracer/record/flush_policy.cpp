#include "tracer/record/flush_policy.h"

#include <torch/csrc/autograd/graph_task.h>

#include <bit>

#include "runtime/capacity.h"

namespace bide {
namespace {

struct Lengths {
  /// From here on, the graph ends when its first op comes round again, so that a loop falls into equal graphs.
  size_t enough;
  size_t most;
};

/// Long enough for fusion to pay, and short enough to compile quickly.
constexpr Lengths kInference{256, 4096};
/// A forward pass waits for its backward, since whatever autograd has saved would have to be stored at a cut.
constexpr Lengths kTraining{8192, 16384};
/// One round of a loop gets a graph of its own if it has this many ops, and moves enough to hide the cost of a flush.
constexpr size_t kMinInRound = 32;
constexpr int64_t kHeavyOnCpu = int64_t{128} << 20;
constexpr int64_t kHeavyOnGpu = int64_t{2} << 30;
/// Inputs that the user has dropped stay allocated until the flush. On the CPU, other processes share the memory, so
/// the limit is fixed. On a GPU it is this share of the card's.
constexpr int64_t kMaxDeadBytesOnCpu = int64_t{192} << 20;
constexpr int64_t kDeadShareDivisor = 32;
/// Counting the dropped inputs visits every buffer, so it is done only this often on the way to the limit.
constexpr int64_t kScansPerLimit = 4;
/// After this many graphs of one op in a row, the next is taken to be one too.
constexpr int64_t kLoneOpsForPattern = 32;
/// A generated `cat` takes a kernel for each piece.
constexpr size_t kManyPieces = 16;

int64_t mostDeadBytes(c10::Device device) {
  if (device.is_cpu()) return kMaxDeadBytesOnCpu;
  return static_cast<int64_t>(std::bit_floor<uint64_t>(capacityOf(device))) / kDeadShareDivisor;
}

bool inBackward() { return torch::autograd::get_current_graph_task_id() != -1; }

/// Whether the graph is the same heavy ops twice. One graph for each round leaves no odd rounds over at a read.
bool isTwoRounds(const Graph& graph, c10::Device device) {
  size_t half = graph.nodes.size() / 2;
  if (half < kMinInRound || graph.nodes.size() % 2 != 0) return false;
  int64_t bytes = 0;
  for (size_t i = 0; i < half; ++i) {
    if (graph.nodes[i].opMeta != graph.nodes[half + i].opMeta) return false;
    bytes += graph.nodes[i].meta().bytesMoved;
  }
  return bytes >= (device.is_cpu() ? kHeavyOnCpu : kHeavyOnGpu);
}

}  // namespace

bool ReadAfterEachOp::holds() {
  if (loneOps_ >= kLoneOpsForPattern && awaitsRead_) *this = {};
  return loneOps_ >= kLoneOpsForPattern;
}

void NoRepeats::noteFlush(const Graph& graph) {
  constexpr size_t kRestPerOp = 16;
  constexpr int64_t kSmallBytes = 256 << 10;
  hasRepeated_ |= graph.newNodes * 2 < graph.nodes.size();
  bool isSmall = graph.bytes <= kSmallBytes * std::ssize(graph.nodes);
  newOps_ = isSmall && !hasRepeated_ ? newOps_ + graph.nodes.size() : 0;
  if (newOps_ < enough_) return;
  rest_ = kRestPerOp * std::exchange(newOps_, 0);
  enough_ *= 2;
}

bool isSmallAndReady(const OpCall& call) {
  // Such ops cost less than recording them, and their results are often read next, as Adam's step counts are.
  // A backward pass, though, can be replayed only if all its ops are deferred.
  return call.device.is_cpu() && !runsBackwardNodes() &&
         std::ranges::all_of(call.operands, [](const at::Tensor* operand) {
           if (operand->dim() != 0) return false;
           const LazyStorage* buffer = LazyStorage::of(storageOf(*operand));
           return buffer == nullptr || buffer->index < 0;
         });
}

bool joinsManyReadyPieces(const OpCall& call) {
  // Such as a data loader's batch, which has nothing to fuse with.
  return call.operands.size() >= kManyPieces && call.op.baseName == "cat" &&
         std::ranges::all_of(call.operands, [](const at::Tensor* operand) { return isReady(*operand); });
}

const char* FlushPolicy::reasonBefore(const Graph& graph, c10::Device device, const OpMeta* meta,
                                      Question buildsAutogradGraph) {
  if (graph.nodes.empty()) return nullptr;
  const OpMeta& first = graph.nodes.front().meta();
  bool beginsStep = sawFinalBackward_ ? buildsAutogradGraph()
                                      : sawBackward_ && meta != nullptr && meta->shapeClass == first.shapeClass;
  if (beginsStep && !inBackward()) return "a training step ended";
  Lengths lengths = tracksGradients_ ? kTraining : kInference;
  if (meta == &first) {
    bool hasTwo = !tracksGradients_ && isTwoRounds(graph, device);
    if (hasTwo) graph.nodes[(graph.nodes.size() / 2) - 1].trieNode->endsRound = true;
    bool hasOne = !tracksGradients_ && graph.nodes.back().trieNode->endsRound;
    if (hasOne || hasTwo || graph.nodes.size() >= lengths.enough) return "a loop came round";
  }
  if (graph.nodes.size() >= std::max(lengths.enough, lengths.most / 2) && meta != nullptr &&
      meta->shapeClass == first.shapeClass)
    return "a loop came round with other sizes";
  if (graph.nodes.size() >= lengths.most) return "the graph reached its greatest length";

  int64_t limit = mostDeadBytes(device);
  if (unscannedBytes_ < limit / kScansPerLimit) return nullptr;
  unscannedBytes_ = 0;
  int64_t dead = 0;
  for (const LazyStorage* buffer : graph.buffers) dead += buffer->input && !buffer->isLive() ? buffer->bytes : 0;
  return dead > limit ? "the graph held too many inputs that had been dropped" : nullptr;
}

bool FlushPolicy::mayCutAmong(const Graph& graph, std::span<const OpMeta* const> ops) const {
  Lengths lengths = tracksGradients_ ? kTraining : kInference;
  const OpMeta& first = graph.nodes.empty() ? *ops.front() : graph.nodes.front().meta();
  auto isHeavy = [&] {
    int64_t bytes = 0;
    for (const Graph::Node& node : graph.nodes) bytes += node.meta().bytesMoved;
    for (const OpMeta* op : ops) bytes += op->bytesMoved;
    return bytes >= (graph.stream.device().is_cpu() ? kHeavyOnCpu : kHeavyOnGpu);
  };
  bool comesRound = false;
  for (size_t i = 1, size = graph.nodes.size() + 1; i < ops.size(); ++i, ++size) {
    if (size >= lengths.most || (ops[i] == &first && size >= lengths.enough)) return true;
    if (size >= std::max(lengths.enough, lengths.most / 2) && ops[i]->shapeClass == first.shapeClass) return true;
    comesRound |= ops[i] == &first && size >= kMinInRound;
  }
  return comesRound && !tracksGradients_ && isHeavy();
}

void FlushPolicy::note(Question buildsAutogradGraph, int64_t inputBytes) {
  sawBackward_ = sawBackward_ || inBackward();
  sawFinalBackward_ = sawFinalBackward_ || (inBackward() && !c10::GradMode::is_enabled());
  tracksGradients_ = tracksGradients_ || sawBackward_ || buildsAutogradGraph();
  unscannedBytes_ += inputBytes;
}

}  // namespace bide
