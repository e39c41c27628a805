#include "runtime/frame.h"

#include "runtime/base/memory.h"
#include "runtime/base/parallel.h"
#include "runtime/cuda/cublaslt.h"
#include "runtime/partial_product.h"

namespace bide {

using compiler::Plan;

namespace {

Layout layoutOf(const compiler::View& view, std::span<const int64_t> symbols) {
  Layout layout{.dtype = toTorchType(view.dtype)};
  for (const compiler::Size& size : view.sizes) layout.sizes.push_back(size.evaluate(symbols));
  for (const compiler::Size& stride : view.strides) layout.strides.push_back(stride.evaluate(symbols));
  return layout;
}

int64_t valueOf(const Plan::Word& word, const Frame& frame) {
  switch (word.kind) {
    case Plan::Word::Kind::Slot: return reinterpret_cast<int64_t>(frame.addresses[word.index]) + word.value;
    case Plan::Word::Kind::Scalar: return frame.scalars[word.index];
    case Plan::Word::Kind::Symbol: return frame.symbols[word.index];
    case Plan::Word::Kind::ErrorFlags: return reinterpret_cast<int64_t>(frame.errorFlags);
    case Plan::Word::Kind::ErrorCode: break;
  }
  return word.index + 1;
}

void copyOnHost(char* to, const char* from, int64_t bytes) {
  constexpr int64_t kBytesPerThread = 256 << 10;
  parallelFor(bytes, kBytesPerThread,
              [&](int64_t first, int64_t end) { std::memcpy(to + first, from + first, end - first); });
}

}  // namespace

Frame::Frame(const Program& program)
    : program(&program), addresses(program.plan.slotBytes.size()), scalars(program.scalarCount) {}

void Frame::fill(const Plan::Launch& launch, std::vector<int64_t>& words) const {
  words.assign(launch.words.size() / launch.count * launch.kernel->batch, 0);
  for (size_t i = 0; i < launch.words.size(); ++i) words[i] = valueOf(launch.words[i], *this);
}

Tensors Frame::operandsOf(const Plan::Call& call) const {
  Tensors operands;
  for (const compiler::View& view : call.operands) {
    operands.push_back(tensorOver(addresses[view.buffer], bytesOf(view.buffer), program->device,
                                  layoutOf(view, symbols), view.offset.evaluate(symbols)));
  }
  return operands;
}

Memories Frame::call(const Plan::Call& call, const std::optional<gpu::Queue>& queue) const {
  const Program::Node& node = program->nodes[call.node];
  const EagerOp& op = opOf(call);
  Memories memories;
  if (isPartialProduct(call, op)) {
    c10::DataPtr sum = runPartialProduct(call, node, operandsOf(call), addresses, symbols, queue);
    if (sum) memories.push_back(std::move(sum));
    return memories;
  }
  if (node.isMatmul) {
    RECORD_FUNCTION("bide::matmul", c10::ArrayRef<const c10::IValue>());
    if (c10::DataPtr product = runMatmul(call, op.globalState, addresses, symbols, *queue)) {
      memories.push_back(std::move(product));
      return memories;
    }
  }
  Tensors operands = operandsOf(call);
  Tensors results = op.call(operands, scalars.data() + node.firstScalar, program->device);
  for (size_t i = 0; i < call.results.size(); ++i) {
    const compiler::View& view = call.results[i];
    memories.push_back(
        takeMemory(results[i], bytesOf(view.buffer), layoutOf(view, symbols), view.offset.evaluate(symbols)));
  }
  return memories;
}

void copyBytes(void* to, const void* from, int64_t bytes, const std::optional<gpu::Queue>& queue) {
  if (bytes == 0) return;
  queue ? queue->copy(to, from, bytes) : copyOnHost(static_cast<char*>(to), static_cast<const char*>(from), bytes);
}

}  // namespace bide
