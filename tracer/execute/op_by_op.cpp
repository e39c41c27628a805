#include "tracer/execute/op_by_op.h"

#include <ATen/ops/_local_scalar_dense_native.h>

#include "tracer/execute/index_guard.h"
#include "tracer/execute/launch_thread.h"

namespace bide {
namespace {

/// Up to these, computing a value on the host takes less time than a flush and a wait for the device.
constexpr int64_t kLargestOnHost = int64_t{2} << 20;
constexpr int kMostOpsOnHost = 64;

class Interpreter {
 public:
  Interpreter(const Graph& graph, c10::Device device, std::vector<c10::DataPtr>& memory, std::vector<bool> spoiled)
      : graph_(graph), device_(device), memory_(memory), outcome_{.spoiled = std::move(spoiled)} {
    outcome_.spoiled.resize(memory.size());
    if (device.is_cuda()) outcome_.flags = ErrorFlags(device, graph.checks.size());
  }

  Interpretation run(const std::vector<bool>& wanted, bool counted) BIDE_NEEDS_LOCK {
    std::vector<bool> needed = graph_.nodesFor(wanted);
    std::vector<int> lastUse(memory_.size(), -1);
    for (int node = 0; node < std::ssize(needed); ++node) {
      if (!needed[node]) continue;
      for (int buffer : buffersOf(graph_.nodes[node])) lastUse[buffer] = node;
    }
    for (int node = 0; node < std::ssize(needed); ++node) {
      if (!needed[node]) continue;
      if (counted) count(*graph_.nodes[node].signature().eager->counter);
      attempt(node);
      for (int buffer : buffersOf(graph_.nodes[node])) {
        if (lastUse[buffer] == node && !wanted[buffer]) memory_[buffer].clear();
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

  void attempt(int index) BIDE_NEEDS_LOCK {
    const Graph::Node& node = graph_.nodes[index];
    try {
      if (std::ranges::none_of(graph_.operandsOf(node),
                               [&](auto operand) -> bool { return outcome_.spoiled[operand.buffer]; })) {
        return call(index);
      }
    } catch (const std::exception&) {
      outcome_.failures.emplace_back(index, std::current_exception());
    }
    for (int buffer : graph_.writtenBy(node)) outcome_.spoiled[buffer] = true;
  }

  void call(int index) BIDE_NEEDS_LOCK {
    const Graph::Node& node = graph_.nodes[index];
    const Signature& signature = node.signature();
    Tensors operands;
    for (size_t i = 0; i < signature.operands.size(); ++i) {
      auto [buffer, offset] = graph_.operandsOf(node)[i];
      int64_t bytes = graph_.buffers[buffer]->bytes;
      if (!memory_[buffer]) memory_[buffer] = allocate(device_, bytes);
      const Layout& layout = signature.operands[i].layout;
      const at::Tensor& made = latest_.tensor;
      bool isLatest = buffer == latest_.buffer && made.defined() && made.storage_offset() == offset &&
                      made.sizes().equals(layout.sizes) && made.strides().equals(layout.strides);
      operands.push_back(isLatest ? std::move(latest_.tensor)
                                  : tensorOver(memory_[buffer].get(), bytes, device_, layout, offset));
    }
    if (signature.op->indexes && device_.is_cuda()) {
      auto check = std::ranges::lower_bound(graph_.checks, index);
      guardIndices(signature, operands, outcome_.flags, check - graph_.checks.begin());
    }
    Tensors results;
    auto run = [&] { results = signature.eager->call(operands, graph_.scalars.data() + node.firstScalar, device_); };
    if (signature.op->convolves && device_.is_cuda()) {
      Launcher::get().runErrand(run, device_);
    } else {
      run();
    }
    for (size_t i = 0; i < results.size(); ++i) {
      const Signature::Result& result = signature.results[i];
      memory_[node.firstResult + i] = takeMemory(results[i], result.bytes, result.layout, result.offset);
      latest_ = {node.firstResult + static_cast<int>(i), std::move(results[i])};
    }
  }

  const Graph& graph_;
  c10::Device device_;
  std::vector<c10::DataPtr>& memory_;
  Interpretation outcome_;
  /// The last result, which is most often the next operand.
  struct {
    int buffer = -1;
    at::Tensor tensor;
  } latest_;
};

}  // namespace

Interpretation interpret(const Graph& graph, const std::vector<bool>& wanted, c10::Device device,
                         std::vector<c10::DataPtr>& memory, bool counted, std::vector<bool> spoiled) {
  return Interpreter(graph, device, memory, std::move(spoiled)).run(wanted, counted);
}

std::optional<c10::Scalar> evaluateOnHost(const Graph& graph, const Buffer& buffer, const at::Tensor& tensor) {
  // Integers, because those come out the same on every device.
  auto suits = [](const Buffer& used) {
    return !used.input && used.bytes <= kLargestOnHost && !c10::isFloatingType(used.dtype);
  };
  if (!buffer.written || !suits(buffer) || tensor.scalar_type() != buffer.dtype || tensor.numel() != 1 ||
      !isPlain(tensor)) {
    return std::nullopt;
  }
  std::vector<bool> wanted(graph.buffers.size());
  wanted[buffer.index] = true;
  std::vector<bool> needed = graph.nodesFor(wanted);
  int ops = 0;
  for (size_t i = 0; i < needed.size(); ++i) {
    if (!needed[i]) continue;
    const Graph::Node& node = graph.nodes[i];
    if (++ops > kMostOpsOnHost || node.signature().op->random ||
        !std::ranges::all_of(graph.operandsOf(node),
                             [&](auto operand) { return suits(*graph.buffers[operand.buffer]); }) ||
        !std::ranges::all_of(graph.writtenBy(node), [&](int written) { return suits(*graph.buffers[written]); })) {
      return std::nullopt;
    }
  }
  CleanDispatch clean;
  std::vector<c10::DataPtr> memory(wanted.size());
  if (!interpret(graph, wanted, c10::kCPU, memory, /*counted=*/false).failures.empty()) return std::nullopt;
  count(Metric::HostOps, ops);
  return at::native::_local_scalar_dense_cpu(
      tensorOver(memory[buffer.index].get(), buffer.bytes, c10::kCPU, {buffer.dtype}, tensor.storage_offset()));
}

}  // namespace bide
