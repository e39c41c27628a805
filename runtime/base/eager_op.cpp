#include "runtime/base/eager_op.h"

#include <ATen/ScalarOps.h>

#include <bit>

#include "runtime/base/memory.h"
#include "runtime/base/random.h"

namespace bide {
namespace {

c10::Scalar fromWord(int64_t word, c10::ScalarType dtype) {
  return c10::isFloatingType(dtype) ? c10::Scalar(std::bit_cast<double>(word)) : c10::Scalar(word);
}

c10::IValue scalarFor(const Placeholder& placeholder, int64_t word) {
  if (placeholder.kind == Placeholder::Kind::Number) return fromWord(word, placeholder.dtype);
  at::Tensor tensor = hostTensorFrom(word, placeholder.dtype);
  if (placeholder.kind == Placeholder::Kind::WrappedNumber) tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

}  // namespace

int64_t toWord(const c10::Scalar& value) {
  return value.isFloatingPoint() ? std::bit_cast<int64_t>(value.toDouble()) : value.toLong();
}

at::Tensor hostTensorFrom(int64_t word, c10::ScalarType dtype) {
  return at::detail::scalar_tensor_static(fromWord(word, dtype), dtype, c10::kCPU);
}

Tensors tensorsIn(c10::ArrayRef<c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) tensors.push_back(value.toTensor());
    if (value.isList()) tensors.append(tensorsIn(value.toListRef()));
  }
  return tensors;
}

at::Tensor wholeStorageOf(const at::Tensor& tensor) {
  int64_t elements = static_cast<int64_t>(tensor.storage().nbytes()) / tensor.element_size();
  return tensorOver(tensor.storage(), {tensor.scalar_type(), {elements}, {1}}, 0);
}

int64_t EagerOp::nextSerial() {
  static std::atomic<int64_t> last = 0;
  return ++last;
}

Tensors EagerOp::call(std::span<at::Tensor> operands, const int64_t* scalars, c10::Device device,
                      bool canRunAgain) const {
  torch::jit::Stack stack = arguments;
  auto operand = operands.begin();
  for (const Placeholder& placeholder : placeholders) {
    if (placeholder.isConjugate) operand->_set_conj(true);
    c10::IValue value =
        placeholder.kind == Placeholder::Kind::Operand ? std::move(*operand++) : scalarFor(placeholder, *scalars++);
    c10::IValue& argument = stack[placeholder.argument];
    if (placeholder.item == Placeholder::kWhole) {
      argument = std::move(value);
      continue;
    }
    if (argument.isSameIdentity(arguments[placeholder.argument])) argument = argument.toList().copy();
    argument.toList().set(placeholder.item, std::move(value));
  }
  {
    GlobalOpStateGuard settings(globalState);
    std::optional<PhiloxGuard> draws;
    if (drawsRandomly) {
      draws.emplace(at::globalContext().defaultGenerator(device),
                    PhiloxState{static_cast<uint64_t>(scalars[0]), static_cast<uint64_t>(scalars[1])});
    }
    handle.callBoxed(stack);
    if (canRunAgain) settings.confirm();
  }
  Tensors returned = tensorsIn(stack);
  Tensors fresh;
  for (int index : results) fresh.push_back(std::move(returned[index]));
  for (int index : wholeResults) fresh[index] = wholeStorageOf(fresh[index]);
  return fresh;
}

bool EagerOp::touchesGlobalState() const {
  return drawsRandomly || isForeign || isCollective ||
         !globalState.agreesWith(GlobalOpState::capture(globalState.coversLibraries()));
}

bool differInSettings(std::span<const EagerOp* const> ops) {
  auto firstLibrary = std::ranges::find_if(ops, [](const EagerOp* op) { return op->globalState.coversLibraries(); });
  const GlobalOpState& usual = (firstLibrary != ops.end() ? *firstLibrary : ops.front())->globalState;
  return std::ranges::any_of(ops, [&](const EagerOp* op) { return !op->globalState.agreesWith(usual); });
}

}  // namespace bide
