// Ops that libraries define through torch.library.
#pragma once

#include "tracer/ops/op_meta.h"

namespace bide {

/// Runs an op's Python at the call, since it may read any state, and records the ops that it calls. False if it has to
/// run eagerly instead.
bool runInline(const OpInfo& op, torch::jit::Stack& stack, RunKernel run);

/// Learns from the real call of a compiled kernel. The op stays eager unless its fake kernel foretells the results'
/// sizes, and it draws no random numbers.
std::unique_ptr<OpMeta> learnCustomOp(const OpCall& call, torch::jit::Stack& stack, RunKernel run);

}  // namespace bide
