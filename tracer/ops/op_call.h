// One call of an op, taken apart into what identifies it, its tensors and its run-time numbers.
#pragma once

#include "tracer/ops/call_key.h"

namespace bide {

/// Points into the boxed arguments, which must outlive it.
class OpCall {
 public:
  /// A number that is 1 is a constant, unless it is a run-time number in `model`.
  OpCall(const OpInfo& op, c10::ArrayRef<c10::IValue> arguments, c10::DeviceType scope, const EagerOp* model = nullptr);

  const CallKey& key() const { return key_; }
  bool isWritten(size_t operand) const { return op.arguments[operandPlaceholders[operand].argument].written; }
  at::Generator generator() const;
  bool buildsAutogradGraph() const {
    return c10::GradMode::is_enabled() && std::ranges::any_of(operands, &at::Tensor::requires_grad);
  }

  const OpInfo& op;
  c10::ArrayRef<c10::IValue> arguments;
  /// False if an argument is of a kind that cannot be deferred, and then nothing below is complete.
  bool deferrable = false;
  bool hasConstantOne = false;
  c10::Device device{c10::kCPU};
  GlobalOpState globalState;
  c10::SmallVector<const at::Tensor*, 8> operands;
  c10::SmallVector<Placeholder, 8> operandPlaceholders;
  c10::SmallVector<int64_t, 4> scalars;
  c10::SmallVector<Placeholder, 4> scalarPlaceholders;

 private:
  bool add(const c10::IValue& value, int argument, int item);
  bool addTensor(const at::Tensor& tensor, int argument, int item);
  void addNumber(const c10::Scalar& number, int argument, int item);
  void addScalar(const Placeholder& placeholder, int64_t word);
  bool keepsOneAtRunTime(const c10::Scalar& one, int argument, int item) const;
  bool mayFailByValue() const;
  /// Adds the longest of a CTC loss's targets, which sizes a result. False if eager would refuse the lengths.
  bool addLongestTarget();
  const c10::IValue& argumentNamed(const char* name) const;
  void addNumberRanges();

  c10::DeviceType scope_;
  const EagerOp* model_;
  CallKey key_;
};

/// Whether a tensor is dense, with nothing between it and its memory.
bool isPlain(const at::Tensor& tensor);

/// Whether the GPU may be writing a CPU tensor, which must then be read in the order of the stream.
bool isPinned(const at::Tensor& tensor);

}  // namespace bide
