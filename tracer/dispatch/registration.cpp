#include "tracer/dispatch/registration.h"

#include <absl/container/flat_hash_map.h>

#include "runtime/base/mutex.h"
#include "runtime/base/private_access.h"
#include "tracer/dispatch/decompose_sequences.h"
#include "tracer/dispatch/decompositions.h"
#include "tracer/dispatch/factories.h"
#include "tracer/dispatch/intercept.h"
#include "tracer/dispatch/sdpa_backend.h"
#include "tracer/dispatch/unboxed_kernel.h"
#include "tracer/record/tracer.h"

namespace bide {

BIDE_EXPOSE_MEMBER(keysByBackend, c10::DispatchKeyExtractor, nonFallthroughKeysPerBackend_);
BIDE_EXPOSE_MEMBER(differsByBackend, c10::DispatchKeyExtractor, requiresBitsetPerBackend_);

namespace {

using c10::DispatchKey;
using c10::impl::OperatorEntry;
using torch::jit::Stack;

class TracingKernel final : public c10::OperatorKernel {
 public:
  explicit TracingKernel(const c10::OperatorHandle& op) : op_(*new OpInfo(op)) { op_.decompose = decompositionOf(op_); }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    intercept(op_, keys, *stack, [&](Stack& arguments) { op.redispatchBoxed(keys & kBelowTracer, &arguments); });
  }

 private:
  /// What has been learned about a custom op points to this, and may outlast the op's library.
  OpInfo& op_;
};

/// Stands before the kernel of an op that reads host memory without asking for it.
class GuardKernel final : public c10::OperatorKernel {
 public:
  GuardKernel(const c10::OperatorHandle& op, DispatchKey key) : op_(op) {
    op_.counter = nullptr;
    if (key != DispatchKey::BackendSelect || op.hasKernelForDispatchKey(key))
      guarded_ = op.getComputedKernelForDispatchKey(key);
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    auto run = [&](Stack& arguments) {
      guarded_ ? guarded_->callBoxed(op, keys, &arguments) : op.redispatchBoxed(keys & kBelowTracer, &arguments);
    };
    bool inScope = Tracer::defersOn(c10::kCPU) || Tracer::defersOn(c10::kCUDA);
    if (!inScope || CleanDispatch::isInherited() || threadMode() == ThreadMode::Bypass) return run(*stack);
    if (op_.baseName.ends_with("ctc_loss") && readyCtcLengths(op_, *stack)) return run(*stack);
    runEagerly(op_, *stack, run, EagerReason::ReadsHostMemory);
  }

 private:
  OpInfo op_;
  std::optional<c10::SafeKernelFunction> guarded_;
};

/// PyTorch warns, once, when a kernel takes the place of another.
class Silence final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

/// Hears of every op, also of those that are defined later. The dispatcher is locked then, hence the use of its
/// entries.
class Registrar final : public c10::OpRegistrationListener {
 public:
  void onOperatorRegistered(const c10::OperatorHandle& op) override {
    if (readsHostMemory(op)) {
      if (op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
          !op.hasKernelForDispatchKey(DispatchKey::BackendSelect)) {
        add(op, DispatchKey::AutogradCPU, std::make_unique<GuardKernel>(op, DispatchKey::AutogradCPU));
      }
      add(op, DispatchKey::BackendSelect, std::make_unique<GuardKernel>(op, DispatchKey::BackendSelect));
    } else if (!op.hasKernelForDispatchKey(DispatchKey::BackendSelect) && !isTransparent(op)) {
      std::optional<c10::KernelFunction> unboxed = makeUnboxedKernel(op);
      auto kernel = unboxed ? add(op, DispatchKey::BackendSelect, std::move(*unboxed))
                            : add(op, DispatchKey::BackendSelect, std::make_unique<TracingKernel>(op));
      MutexLock lock(mutex_);
      kernels_.emplace(&entryOf(op), kernel);
      apply(entryOf(op), kernel);
    }
  }

  void onOperatorDeregistered(const c10::OperatorHandle& op) override {
    MutexLock lock(mutex_);
    if (auto kernel = kernels_.extract(&entryOf(op))) {
      entryOf(op).deregisterKernel_(c10::Dispatcher::singleton(), DispatchKey::BackendSelect, kernel.mapped());
    }
  }

  void setDevice(std::optional<c10::DeviceType> device) {
    MutexLock lock(mutex_);
    if (std::exchange(device_, device) == device) return;
    for (auto& [entry, kernel] : kernels_) apply(*entry, kernel);
  }

 private:
  using Registered = OperatorEntry::AnnotatedKernelContainerIterator;

  static Registered add(const c10::OperatorHandle& op, DispatchKey key, c10::KernelFunction kernel) {
    return entryOf(op).registerKernel(c10::Dispatcher::singleton(), key, std::move(kernel), std::nullopt, nullptr,
                                      "registered by bide");
  }

  template <typename Kernel>
  static Registered add(const c10::OperatorHandle& op, DispatchKey key, std::unique_ptr<Kernel> kernel) {
    return add(op, key, c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)));
  }

  void apply(OperatorEntry& entry, Registered ours) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // A library may have put a kernel of its own on top, which has to run in any case.
    bool hasOtherKernel = &entry.kernelForDispatchKey(DispatchKey::BackendSelect) != &ours->kernel;
    auto& extractor = const_cast<c10::DispatchKeyExtractor&>(entry.dispatchKeyExtractor());
    extractor.setOperatorHasFallthroughForKey(DispatchKey::BackendSelect, !device_ && !hasOtherKernel);
    if (device_ != c10::kCUDA || hasOtherKernel) return;
    // Ops on the host alone, such as those on an optimizer's hundreds of step counts, need not come by.
    c10::DispatchKeySet& onHost = keysByBackend(extractor)[c10::DispatchKeySet(DispatchKey::CPU).getBackendIndex()];
    onHost = onHost.remove(DispatchKey::BackendSelect);
    differsByBackend(extractor) = true;
  }

  Mutex mutex_;
  absl::flat_hash_map<OperatorEntry*, Registered> kernels_ ABSL_GUARDED_BY(mutex_);
  std::optional<c10::DeviceType> device_ ABSL_GUARDED_BY(mutex_) = c10::kCPU;
};

Registrar& registerKernels() {
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  auto registrar = std::make_unique<Registrar>();
  Registrar& result = *registrar;
  // The kernels stay for as long as the process.
  static const auto* const kRegistration =
      new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().addRegistrationListener(std::move(registrar)));
  std::ignore = kRegistration;
  registerFactories();
  installSdpaChoice();
  return result;
}

}  // namespace

void setIntercepting(std::optional<c10::DeviceType> device) {
  static Registrar& registrar = registerKernels();
  registrar.setDevice(device);
}

}  // namespace bide
