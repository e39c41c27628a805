#include "tracer/dispatch/unboxed_kernel.h"

#include <absl/container/flat_hash_map.h>

namespace bide {
namespace {

using at::Tensor;
using c10::Scalar;

/// Whether this thread's last such op ran eagerly because all do for now.
constinit thread_local bool wasResting = false;

template <typename... Arguments>
class UnboxedKernel final : public c10::OperatorKernel {
 public:
  explicit UnboxedKernel(const c10::OperatorHandle& op) : op_(op), typed_(op.typed<Tensor(const Arguments&...)>()) {}

  Tensor operator()(c10::DispatchKeySet keys, const Arguments&... arguments) {
    if (threadMode() == ThreadMode::Bypass) return typed_.redispatch(keys & kBelowTracer, arguments...);
    Borrowed<sizeof...(Arguments)> borrowed(arguments...);
    if (Tensor result; wasResting && runIfResting(op_, keys, borrowed.values, [&] {
                         result = typed_.redispatch(keys & kBelowTracer, arguments...);
                       }))
      return result;
    OpMeta::Values returns;
    auto [isRecorded, reason] = recordIfKnown(op_, keys, borrowed.values, returns);
    wasResting = reason == EagerReason::ReadAfterEachOp || reason == EagerReason::NoRepeats;
    if (isRecorded) return std::move(returns[0]).toTensor();
    torch::jit::Stack stack{arguments...};
    auto run = [&](torch::jit::Stack& boxed) { typed_.redispatchBoxed(keys & kBelowTracer, &boxed); };
    reason ? runEagerly(op_, stack, run, *reason) : intercept(op_, keys, stack, run);
    return std::move(stack.back()).toTensor();
  }

 private:
  OpInfo op_;
  c10::TypedOperatorHandle<Tensor(const Arguments&...)> typed_;
};

template <typename... Arguments>
c10::KernelFunction make(const c10::OperatorHandle& op) {
  using Kernel = UnboxedKernel<Arguments...>;
  return c10::KernelFunction::makeFromUnboxedFunctor<false, Kernel>(std::make_unique<Kernel>(op));
}

/// A letter for each: T for a tensor that is only read, and S for a scalar.
std::string spell(const std::vector<c10::Argument>& arguments) {
  std::string letters;
  for (const c10::Argument& argument : arguments) {
    c10::TypeKind kind = argument.real_type()->kind();
    bool isTensor = kind == c10::TypeKind::TensorType && argument.alias_info() == nullptr;
    letters += isTensor ? 'T' : kind == c10::TypeKind::NumberType ? 'S' : '?';
  }
  return letters;
}

}  // namespace

std::optional<c10::KernelFunction> makeUnboxedKernel(const c10::OperatorHandle& op) {
  static const absl::flat_hash_map<std::string, c10::KernelFunction (*)(const c10::OperatorHandle&)> kMakers{
      {"T", make<Tensor>},
      {"TS", make<Tensor, Scalar>},
      {"TT", make<Tensor, Tensor>},
      {"TTS", make<Tensor, Tensor, Scalar>},
      {"TTTSS", make<Tensor, Tensor, Tensor, Scalar, Scalar>}};
  auto maker = kMakers.find(spell(op.schema().arguments()));
  if (maker == kMakers.end() || spell(op.schema().returns()) != "T") return std::nullopt;
  if (OpInfo info(op); info.foreign || !info.deferrable) return std::nullopt;
  return maker->second(op);
}

}  // namespace bide
