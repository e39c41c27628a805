// One call of an op, taken apart into what identifies it, its tensors and its run-time numbers.
#pragma once

#include "runtime/eager_op.h"
#include "tracer/op_table.h"

namespace bide {

/// Points into the boxed arguments, which must outlive it.
class Invocation {
 public:
  Invocation(const OpInfo& op, c10::ArrayRef<c10::IValue> arguments, c10::DeviceType scope);

  /// Equal keys mean equal errors and result layouts. The first word only classifies the run-time numbers.
  c10::IntArrayRef key() const { return key_; }
  /// The key without the operands' sizes and strides, and without the arguments that are sizes.
  std::vector<int64_t> keyWithoutSizes(std::vector<int64_t>& sizeArguments) const;
  bool isWritten(size_t operand) const { return op.arguments[operandHoles[operand].argument].written; }
  at::Generator generator() const;
  bool buildsAutogradGraph() const {
    return c10::GradMode::is_enabled() && std::ranges::any_of(operands, &at::Tensor::requires_grad);
  }

  const OpInfo& op;
  c10::ArrayRef<c10::IValue> arguments;
  /// False if an argument is of a kind that cannot wait, and then nothing below is complete.
  bool deferrable = false;
  c10::Device device{c10::kCPU};
  Ambient ambient;
  c10::SmallVector<const at::Tensor*, 8> operands;
  c10::SmallVector<Hole, 8> operandHoles;
  c10::SmallVector<int64_t, 4> scalars;
  c10::SmallVector<Hole, 4> scalarHoles;

 private:
  bool add(const c10::IValue& value, int argument, int item);
  bool addTensor(const at::Tensor& tensor, int argument, int item);
  void addNumber(const c10::Scalar& number, int argument, int item);
  void addScalar(const Hole& hole, int64_t word);
  bool mayFailByValue() const;
  int64_t classifyScalars() const;

  c10::DeviceType scope_;
  c10::SmallVector<int64_t, 48> key_;
};

/// Whether a tensor is dense, with nothing between it and its memory.
bool isPlain(const at::Tensor& tensor);

}  // namespace bide
