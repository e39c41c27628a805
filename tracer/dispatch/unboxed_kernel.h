// A short cut for the commonest kinds of op. Boxing a tensor that only Python holds takes the GIL, and so does unboxing
// it, so these kernels record from arguments that they only borrow.
#pragma once

#include "tracer/dispatch/intercept.h"

namespace bide {

/// The keys that come after the tracer's.
constexpr c10::DispatchKeySet kBelowTracer(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);

/// Boxed arguments that count no references to their tensors.
template <size_t Count>
class Borrowed {
 public:
  template <typename... Arguments>
  explicit Borrowed(const Arguments&... arguments) : values{borrow(arguments)...} {}
  ~Borrowed() {
    for (c10::IValue& value : values) {
      if (value.isTensor()) std::ignore = value.toTensor().unsafeReleaseTensorImpl();
    }
  }
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;

  std::array<c10::IValue, Count> values;

 private:
  static c10::IValue borrow(const c10::Scalar& number) { return number; }
  static c10::IValue borrow(const at::Tensor& tensor) {
    return at::Tensor(
        c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim(tensor.unsafeGetTensorImpl()));
  }
};

/// Nothing unless the op can be deferred, takes a few tensors and numbers, and makes one new tensor.
std::optional<c10::KernelFunction> makeUnboxedKernel(const c10::OperatorHandle& op);

}  // namespace bide
