// What differs from one run of a program to the next: addresses, numbers and sizes.
#pragma once

#include "runtime/program.h"

namespace bide {

/// One for each result of a call.
using Memories = c10::SmallVector<c10::DataPtr, 4>;

struct Frame {
  explicit Frame(const Program& program);

  int64_t bytesOf(int slot) const { return program->plan.slotBytes[slot].evaluate(symbols); }
  const EagerOp& opOf(const compiler::Plan::Call& call) const {
    return ops.empty() ? *program->nodes[call.node].op : *ops[call.node];
  }
  /// Writes the kernel's parameter.
  void fill(const compiler::Plan::Launch& launch, std::vector<int64_t>& words) const;
  Tensors operandsOf(const compiler::Plan::Call& call) const;
  Memories call(const compiler::Plan::Call& call, const std::optional<gpu::Queue>& queue) const;

  const Program* program;
  std::vector<void*> addresses;
  std::vector<int64_t> scalars;
  std::vector<int64_t> symbols;
  /// If there are any, they stand in for those of the program's nodes.
  std::vector<const EagerOp*> ops;
  uint8_t* errorFlags = nullptr;
};

/// On the host if there is no queue.
void copyBytes(void* to, const void* from, int64_t bytes, const std::optional<gpu::Queue>& queue);

}  // namespace bide
