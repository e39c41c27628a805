// An ATen call that can be made again with other tensors and numbers.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

#include "runtime/base/global_op_state.h"
#include "runtime/base/metrics.h"
#include "runtime/base/thread_mode.h"

namespace bide {

using Tensors = c10::SmallVector<at::Tensor, 4>;

/// An argument, or an item of a list argument, that each call supplies. Operands and scalars fill placeholders in
/// order.
struct Placeholder {
  enum class Kind : uint8_t {
    Operand,
    Number,
    /// A Python number that PyTorch passes as a tensor.
    WrappedNumber,
    /// A 0-dim CPU tensor among CUDA operands, kept by value.
    HostTensor,
  };
  static constexpr int kWhole = -1;

  Kind kind;
  c10::ScalarType dtype;
  int argument;
  int item = kWhole;
  /// The operand is a lazy conjugate of what lies in memory.
  bool isConjugate = false;
};

/// A run-time scalar is one word: a double's bits for a floating dtype, and an integer otherwise.
int64_t toWord(const c10::Scalar& value);
at::Tensor hostTensorFrom(int64_t word, c10::ScalarType dtype);

/// The tensors among boxed values, with lists spread out.
Tensors tensorsIn(c10::ArrayRef<c10::IValue> values);

/// A vector of all the elements in a tensor's storage.
at::Tensor wholeStorageOf(const at::Tensor& tensor);

struct EagerOp {
  static int64_t nextSerial();
  /// Returns the new results. Unless it `canRunAgain`, it throws `SettingsChanged` only before the kernel has begun.
  Tensors call(std::span<at::Tensor> operands, const int64_t* scalars, c10::Device device,
               bool canRunAgain = true) const;
  /// Whether it borrows a generator, needs other settings than are in force, or runs code that may do anything.
  bool touchesGlobalState() const;

  c10::OperatorHandle handle;
  /// None stands in the placeholders.
  torch::jit::Stack arguments;
  std::vector<Placeholder> placeholders;
  /// Which of the returned tensors are new results.
  std::vector<int> results;
  /// The results that stand for their whole storages, in which further returned tensors lie.
  std::vector<int> wholeResults;
  GlobalOpState globalState;
  /// The last two scalars are then the Philox seed and offset.
  bool drawsRandomly = false;
  /// It calls cuBLAS, cuDNN, CUB or the like, and so is no fallback for want of a generated kernel.
  bool callsLibrary = false;
  /// It is known to hand the device nothing but its arguments, so a CUDA graph can stand for it.
  bool isCapturable = true;
  /// Its kernel is not PyTorch's, so it runs on the caller's thread, and never on a guess.
  bool isForeign = false;
  /// It stands for a `Collective`, and is itself never called.
  bool isCollective = false;
  /// Library calls, or this op's fallbacks.
  Counter* counter = nullptr;
  /// Tells it from any other, also from one that had its address.
  int64_t serial = nextSerial();
};

/// Whether one of the settings that all threads share changed between these ops.
bool differInSettings(std::span<const EagerOp* const> ops);

}  // namespace bide
