#include "tracer/ops/kernel_override.h"

#include <absl/strings/match.h>

#include <atomic>

#include "runtime/base/private_access.h"

namespace bide {

using c10::DispatchKey;

BIDE_EXPOSE_MEMBER(definitionOf, c10::OperatorHandle, operatorDef_);
BIDE_EXPOSE_MEMBER(dispatchTableOf, c10::impl::OperatorEntry, dispatchTable_);
BIDE_EXPOSE_MEMBER(kernelsOf, c10::impl::OperatorEntry, kernels_);
BIDE_EXPOSE_MEMBER(functionOf, c10::KernelFunction, unboxed_kernel_func_);
BIDE_EXPOSE_MEMBER(symbolicFunctionOf, c10::KernelFunction, sym_unboxed_kernel_func_);
BIDE_EXPOSE_MEMBER(boxedKernelOf, c10::KernelFunction, boxed_kernel_func_);
BIDE_EXPOSE_MEMBER(functorOf, c10::BoxedKernel, functor_);

c10::impl::OperatorEntry& entryOf(c10::OperatorHandle op) { return definitionOf(op)->op; }

bool hasPythonKernel(const c10::OperatorHandle& op, c10::DeviceType device) {
  DispatchKey backend = device == c10::kCPU ? DispatchKey::CPU : DispatchKey::CUDA;
  c10::KernelFunction& kernel = dispatchTableOf(entryOf(op))[c10::getDispatchTableIndexForDispatchKey(backend)];
  const c10::OperatorKernel* functor = functorOf(boxedKernelOf(kernel)).get();
  return functor != nullptr && absl::StrContains(typeid(*functor).name(), "PythonKernelHolder");
}

bool OverrideCheck::isOverridden(const c10::OperatorHandle& op, c10::DeviceType device) const {
  DispatchKey backend = device == c10::kCPU ? DispatchKey::CPU : DispatchKey::CUDA;
  c10::impl::OperatorEntry& entry = entryOf(op);
  c10::KernelFunction& kernel = dispatchTableOf(entry)[c10::getDispatchTableIndexForDispatchKey(backend)];
  auto function = std::bit_cast<uintptr_t>(functionOf(kernel)) | std::bit_cast<uintptr_t>(symbolicFunctionOf(kernel));
  std::atomic_ref builtIn(builtIn_[device == c10::kCPU ? 0 : 1]);
  if (builtIn.load(std::memory_order_relaxed) == function) return false;
  if (op.operator_name().name.starts_with("aten::")) {
    // In the order in which the dispatcher looks. It keeps the source file of each registration.
    for (DispatchKey key :
         {backend, DispatchKey::CompositeExplicitAutogradNonFunctional, DispatchKey::CompositeExplicitAutograd}) {
      auto found = kernelsOf(entry).find(key);
      if (found == kernelsOf(entry).end()) continue;
      if (!absl::StrContains(found->second.front().debug, "aten/src/ATen/")) return true;
      break;
    }
  }
  builtIn.store(function, std::memory_order_relaxed);
  return false;
}

}  // namespace bide
