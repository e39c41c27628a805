// A collective among a program's steps. It goes on beside those that follow, until one of them uses its memory.
#pragma once

#include <map>

#include "codegen/interface.h"
#include "runtime/base/eager_op.h"

namespace bide {

/// One call of a process group. The first operand of its node only keeps it in order with the others.
class Collective {
 public:
  Collective() = default;
  virtual ~Collective() = default;
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;

  /// Throws if it has been started before. The operands' memory must last until `wait` has returned.
  virtual void start(std::span<const at::Tensor> operands) = 0;
  /// Holds up the current stream or, on the CPU, the thread.
  virtual void wait() = 0;
};

/// By node.
using Collectives = std::map<int, std::shared_ptr<Collective>>;

/// For each step that starts a collective, the first later step that uses its memory, or else the number of steps.
/// Changes the plan so that it frees none of that memory before.
std::map<size_t, size_t> scheduleCollectives(compiler::Plan& plan, c10::function_ref<bool(int node)> isCollective);

}  // namespace bide
