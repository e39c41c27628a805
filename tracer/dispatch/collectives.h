// torch.distributed's collectives as nodes of the graph.
#pragma once

#include "tracer/ops/op_info.h"

namespace bide {

/// Whether it is a collective that writes its first argument and reads its other tensors, and has no other effect.
bool onlyExchangesTensors(const OpInfo& op);

/// Records the collective, and leaves on the stack a `Work` that is complete: whatever uses its tensors comes after it
/// in the graph. Other ranks wait for it, so this is done only within a training step, which is launched when it ends.
/// Otherwise it calls `runNow`.
void interceptCollective(const OpInfo& op, torch::jit::Stack& stack, c10::DeviceType scope,
                         c10::function_ref<void()> runNow);

/// Has `run` run it now, and notes it for the `CollectiveOrder`.
void runCollective(const OpInfo& op, torch::jit::Stack& stack, c10::DeviceType device, RunKernel run);

}  // namespace bide
