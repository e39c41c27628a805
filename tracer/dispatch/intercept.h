// What happens to an op that reaches the tracer's kernels.
#pragma once

#include "tracer/ops/op_meta.h"
#include "tracer/support/event_log.h"

namespace bide {

/// Why an op was not recorded.
enum class EagerReason : uint8_t {
  NotDeferrable,
  Arguments,
  Operands,
  ReadAfterEachOp,
  NoRepeats,
  NewShapes,
  ReadsHostMemory
};

/// Records the op, or has `run` run it once its operands are materialized.
void intercept(const OpInfo& op, c10::DispatchKeySet keys, torch::jit::Stack& stack, RunKernel run);
/// Has `run` run the op, and the ops that it calls, eagerly.
void runEagerly(const OpInfo& op, torch::jit::Stack& stack, RunKernel run, EagerReason reason);

struct Shortcut {
  bool isRecorded = false;
  /// If it is known already that the op is to run eagerly.
  std::optional<EagerReason> reason;
};

/// The usual case alone, which leaves the arguments as they are unless the op returns one.
Shortcut recordIfKnown(const OpInfo& op, c10::DispatchKeySet keys, std::span<c10::IValue> arguments,
                       OpMeta::Values& returns);
/// While every op runs eagerly, this is all that one needs whose operands are ready and only read. False if it has not
/// been run. Its first argument must be a tensor.
bool runIfResting(const OpInfo& op, c10::DispatchKeySet keys, std::span<const c10::IValue> arguments,
                  c10::function_ref<void()> run);

}  // namespace bide
