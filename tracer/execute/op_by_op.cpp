#include "tracer/execute/op_by_op.h"

#include <ranges>

#include "tracer/execute/deferred_errors.h"
#include "tracer/execute/launch_thread.h"
#include "tracer/ops/index_check.h"

namespace bide {
namespace {

constexpr const char* kReadsFailure = "bide: an op has used the result of another thread's op, which failed";
/// Up to these, running ops twice costs less than storing a graph of the least size.
constexpr int kMaxOpsAside = 16;
constexpr int64_t kMaxBytesAside = int64_t{2} << 20;
constexpr int64_t kLeastGraphForAside = int64_t{16} << 20;

class OpByOpRun {
 public:
  OpByOpRun(const Graph& graph, c10::Device device, std::vector<c10::DataPtr>& memory, Damage damage)
      : graph_(graph), device_(device), memory_(memory), damage_(std::move(damage)), isUnusable_(damage_.inputs) {
    outcome_.poisoned.resize(memory.size());
    isUnusable_.resize(memory.size());
    for (const LazyStorage* buffer : graph.buffers) predatesFailure_.push_back(buffer->input);
  }

  OpByOpOutcome run(const std::vector<bool>& wanted, bool counted, const Shortcuts& shortcuts) BIDE_NEEDS_LOCK {
    std::vector<bool> needed = graph_.nodesFor(wanted);
    std::vector<int> lastUse(memory_.size(), -1);
    for (int node = 0; node < std::ssize(needed); ++node) {
      if (!needed[node]) continue;
      for (int buffer : buffersOf(graph_.nodes[node])) lastUse[buffer] = node;
    }
    auto stretch = shortcuts.stretches.begin();
    // The nodes before this one have been done by a shortcut.
    int done = 0;
    const HeadStart& headStart = shortcuts.headStart;
    for (const Graph::Node& node : std::span(graph_.nodes).first(headStart.nodes)) {
      for (int buffer : graph_.writtenBy(node)) predatesFailure_[buffer] = true;
    }
    for (int node = 0; node < std::ssize(needed); ++node) {
      if (stretch != shortcuts.stretches.end() && stretch->begin == node) {
        auto [begin, end] = *stretch++;
        c10::SmallVector<int, 32> nodes;
        std::ranges::copy_if(std::views::iota(begin, end), std::back_inserter(nodes),
                             [&](int other) -> bool { return needed[other]; });
        auto isNeededLater = [&](int buffer) { return wanted[buffer] || lastUse[buffer] >= end; };
        if (attempt(shortcuts, {nodes, memory_, isNeededLater})) done = end;
      }
      if (!needed[node]) continue;
      if (node >= done) {
        if (counted && !graph_.collectives.contains(node)) count(*graph_.nodes[node].meta().eager->counter);
        if (node >= headStart.nodes) attempt(node, node == headStart.nodes ? headStart.failure : nullptr);
      }
      for (int buffer : buffersOf(graph_.nodes[node])) {
        bool isHeld = graph_.buffers[buffer]->input && graph_.buffers[buffer]->isLive();
        if (lastUse[buffer] == node && !wanted[buffer] && !isHeld) memory_[buffer].clear();
      }
    }
    return std::move(outcome_);
  }

 private:
  c10::SmallVector<int, 4> buffersOf(const Graph::Node& node) const {
    c10::SmallVector<int, 4> buffers = graph_.writtenBy(node);
    for (const Graph::Operand& operand : graph_.operandsOf(node)) buffers.push_back(operand.buffer);
    return buffers;
  }

  bool hasFailed(ThreadId thread) const {
    auto isOwn = [&](const auto& failure) { return mayBeSameThread(graph_.nodes[failure.first].thread, thread); };
    return std::ranges::any_of(outcome_.failures, isOwn) || (damage_.hasFailed && damage_.hasFailed(thread));
  }

  /// False if the nodes are still to be run.
  bool attempt(const Shortcuts& shortcuts, const Shortcuts::Task& task) {
    if (task.nodes.empty() || !outcome_.failures.empty()) return false;
    try {
      if (!shortcuts.run(task)) return false;
    } catch (const std::exception&) {
      outcome_.failures.emplace_back(task.nodes.front(), std::current_exception());
    }
    bool hasFailed = !outcome_.failures.empty();
    for (int node : task.nodes) {
      for (int buffer : graph_.writtenBy(graph_.nodes[node])) {
        isUnusable_[buffer] = outcome_.poisoned[buffer] = hasFailed;
        predatesFailure_[buffer] = !hasFailed;
      }
    }
    return true;
  }

  void attempt(int index, const std::exception_ptr& knownFailure) BIDE_NEEDS_LOCK {
    const Graph::Node& node = graph_.nodes[index];
    bool followsFailure = hasFailed(node.thread);
    std::span<const Graph::Operand> operands = graph_.operandsOf(node);
    // The user has made a buffer that is first written in part, as with `empty`.
    for (size_t i = 0; i < operands.size(); ++i) {
      const OpMeta::Operand& operand = node.meta().operands[i];
      int buffer = operands[i].buffer;
      if (operand.written && !memory_[buffer] && !isUnusable_[buffer] &&
          operand.layout.numel() < graph_.buffers[buffer]->elements())
        predatesFailure_[buffer] = true;
    }
    c10::SmallVector<int, 4> written = graph_.writtenBy(node);
    std::exception_ptr failure;
    if (std::ranges::any_of(operands, [&](auto operand) -> bool { return isUnusable_[operand.buffer]; })) {
      failure = damage_.error ? damage_.error : std::make_exception_ptr(c10::Error(kReadsFailure));
    } else if (!followsFailure ||
               std::ranges::none_of(written, [&](int buffer) -> bool { return predatesFailure_[buffer]; })) {
      try {
        if (knownFailure) std::rethrow_exception(knownFailure);
        call(index);
        for (int buffer : written) predatesFailure_[buffer] = predatesFailure_[buffer] || !followsFailure;
        return;
      } catch (const std::exception&) {
        failure = std::current_exception();
      }
    }
    if (!followsFailure) outcome_.failures.emplace_back(index, failure);
    for (int buffer : written) {
      isUnusable_[buffer] = true;
      outcome_.poisoned[buffer] = !predatesFailure_[buffer];
    }
  }

  void call(int index) BIDE_NEEDS_LOCK {
    const Graph::Node& node = graph_.nodes[index];
    const OpMeta& meta = node.meta();
    Tensors operands;
    for (size_t i = 0; i < meta.operands.size(); ++i) {
      auto [buffer, offset] = graph_.operandsOf(node)[i];
      int64_t bytes = graph_.buffers[buffer]->bytes;
      if (!memory_[buffer]) memory_[buffer] = allocate(device_, bytes);
      const Layout& layout = meta.operands[i].layout;
      const at::Tensor& made = latest_.tensor;
      bool isLatest = buffer == latest_.buffer && made.defined() && made.storage_offset() == offset &&
                      made.scalar_type() == layout.dtype && made.sizes().equals(layout.sizes) &&
                      made.strides().equals(layout.strides);
      operands.push_back(isLatest ? std::move(latest_.tensor)
                                  : tensorOver(memory_[buffer].get(), bytes, device_, layout, offset));
    }
    if (hasBadIndex(meta, operands)) std::rethrow_exception(badIndexError(node));
    if (meta.op->standsForCollective) {
      graph_.collectives.at(index)->start(operands);
      return graph_.collectives.at(index)->wait();
    }
    Tensors results;
    auto run = [&] { results = meta.eager->call(operands, graph_.scalars.data() + node.firstScalar, device_); };
    if (meta.op->convolves && device_.is_cuda()) {
      LaunchThread::get().runOnThread(run, device_);
    } else {
      run();
    }
    for (size_t i = 0; i < results.size(); ++i) {
      const OpMeta::Result& result = meta.results[i];
      memory_[node.firstResult + i] = takeMemory(results[i], result.bytes, result.layout, result.offset);
      latest_ = {node.firstResult + static_cast<int>(i), std::move(results[i])};
    }
  }

  const Graph& graph_;
  c10::Device device_;
  std::vector<c10::DataPtr>& memory_;
  Damage damage_;
  OpByOpOutcome outcome_;
  /// The buffers that lack a write, or cannot be trusted.
  std::vector<bool> isUnusable_;
  /// Those that eager would have had when it stopped.
  std::vector<bool> predatesFailure_;
  /// The last result, which is most often the next operand.
  struct {
    int buffer = -1;
    at::Tensor tensor;
  } latest_;
};

}  // namespace

OpByOpOutcome runOpByOp(const Graph& graph, const std::vector<bool>& wanted, c10::Device device,
                        std::vector<c10::DataPtr>& memory, bool counted, Damage damage, const Shortcuts& shortcuts) {
  return OpByOpRun(graph, device, memory, std::move(damage)).run(wanted, counted, shortcuts);
}

at::Tensor runAside(const Graph& graph, const LazyStorage& buffer, const at::Tensor& tensor,
                    c10::function_ref<bool(const LazyStorage&)> sound) {
  if (buffer.index < 0 || !buffer.written || graph.bytes < kLeastGraphForAside || !graph.collectives.empty()) return {};
  std::vector<bool> wanted(graph.buffers.size());
  wanted[buffer.index] = true;
  std::vector<bool> needed = graph.nodesFor(wanted);
  if (std::ranges::count(needed, true) > kMaxOpsAside) return {};
  c10::Device device = graph.stream.device();
  std::vector<c10::DataPtr> memory(wanted.size());
  auto suits = [&](int index) {
    const LazyStorage& used = *graph.buffers[index];
    if (used.input) memory[index] = {used.memory.get(), device};
    return used.bytes <= kMaxBytesAside && (!used.input || (!used.written && used.memory && sound(used)));
  };
  // Integers, because those come out the same in any kernel.
  auto isIntegral = [](const auto& view) { return c10::isIntegralType(view.layout.dtype, /*includeBool=*/true); };
  for (size_t i = 0; i < needed.size(); ++i) {
    if (!needed[i]) continue;
    const Graph::Node& node = graph.nodes[i];
    const OpMeta& meta = node.meta();
    if (meta.op->random || meta.op->foreign || meta.op->indexes || !std::ranges::all_of(meta.operands, isIntegral) ||
        !std::ranges::all_of(meta.results, isIntegral) || !std::ranges::all_of(graph.writtenBy(node), suits) ||
        !std::ranges::all_of(graph.operandsOf(node), suits, &Graph::Operand::buffer)) {
      return {};
    }
  }
  if (!runOpByOp(graph, wanted, device, memory, /*counted=*/false).failures.empty()) return {};
  return tensorOver(storageOver(std::move(memory[buffer.index]), buffer.bytes), Layout::of(tensor),
                    tensor.storage_offset());
}

}  // namespace bide
