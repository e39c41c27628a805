#include "tracer/execute/host_evaluation.h"

#include <ATen/ops/_local_scalar_dense_native.h>

#include "tracer/execute/op_by_op.h"

namespace bide {
namespace {

/// Up to these, computing a value on the host takes less time than a flush and a wait for the device.
constexpr int64_t kMaxOnHost = int64_t{2} << 20;
constexpr int kMaxOpsOnHost = 64;
constexpr size_t kMaxInputs = 4;

}  // namespace

std::optional<c10::Scalar> evaluateOnHost(const Graph& graph, const LazyStorage& buffer, const at::Tensor& tensor,
                                          const std::function<void(std::span<LazyStorage* const>)>& fetch) {
  // Integers, because those come out the same on every device.
  c10::SmallVector<LazyStorage*, kMaxInputs> inputs;
  auto suits = [&](const LazyStorage& used) {
    if (used.bytes > kMaxOnHost || !c10::isIntegralType(used.dtype, /*includeBool=*/true)) return false;
    if (!used.input) return true;
    if (std::ranges::count(inputs, &used) == 0) inputs.push_back(graph.buffers[used.index]);
    return fetch && !used.written && used.memory && used.bytes <= KnownContents::kMaxBytesOnHost &&
           inputs.size() <= kMaxInputs;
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
    if (++ops > kMaxOpsOnHost || node.meta().op->random ||
        !std::ranges::all_of(node.meta().operands,
                             [](const auto& operand) { return c10::isIntegralType(operand.layout.dtype, true); }) ||
        !std::ranges::all_of(graph.operandsOf(node),
                             [&](auto operand) { return suits(*graph.buffers[operand.buffer]); }) ||
        !std::ranges::all_of(graph.writtenBy(node), [&](int written) { return suits(*graph.buffers[written]); })) {
      return std::nullopt;
    }
  }
  if (!inputs.empty()) fetch(inputs);
  CleanDispatch clean;
  std::vector<c10::DataPtr> memory(wanted.size());
  for (const LazyStorage* input : inputs) {
    if (!input->known.onHost.defined()) return std::nullopt;
    memory[input->index] = {input->known.onHost.mutable_data_ptr(), c10::kCPU};
  }
  if (!runOpByOp(graph, wanted, c10::kCPU, memory, /*counted=*/false).failures.empty()) return std::nullopt;
  count(Metric::HostOps, ops);
  return at::native::_local_scalar_dense_cpu(
      tensorOver(memory[buffer.index].get(), buffer.bytes, c10::kCPU, {buffer.dtype}, tensor.storage_offset()));
}

}  // namespace bide
