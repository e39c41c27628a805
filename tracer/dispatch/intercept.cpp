#include "tracer/dispatch/intercept.h"

#include <ATen/Parallel.h>
#include <absl/strings/match.h>
#include <c10/util/ScopeExit.h>

#include "runtime/base/simulated_streams.h"
#include "tracer/dispatch/collectives.h"
#include "tracer/dispatch/custom_ops.h"
#include "tracer/dispatch/probe_policy.h"
#include "tracer/dispatch/transfer.h"

namespace bide {
namespace {

using torch::jit::Stack;

constexpr const char* kValueWasRead = "a value was read";

/// The tensors among an op's arguments.
struct Touched {
  void add(const c10::IValue& value, bool written) {
    if (value.isList()) {
      for (const c10::IValue& item : value.toListRef()) add(item, written);
    }
    // Objects, dictionaries and tuples may hold tensors too.
    hidden |= value.isObject() || value.isGenericDict() || value.isTuple() || value.isPyObject() || value.isStorage();
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const at::Tensor& tensor = value.toTensor();
    bool hasMemory = tensor.has_storage() && !tensor.is_nested();
    hidden |= !hasMemory;
    if (tensor.is_cuda()) gpu = tensor.device();
    onHost |= tensor.is_cpu();
    small &= hasMemory && tensor.dim() == 0;
    if (hasMemory) storages.emplace_back(tensor.storage().unsafeGetStorageImpl(), written);
  }

  c10::SmallVector<std::pair<c10::StorageImpl*, bool>, 8> storages;
  std::optional<c10::Device> gpu;
  bool onHost = false;
  bool small = true;
  /// Some memory that the op may reach is not in `storages`.
  bool hidden = false;
};

bool isRelevant(c10::DispatchKeySet keys) {
  // Fake tensors carry the key of the device that they stand for, too.
  if (keys.has_backend(c10::BackendComponent::MetaBit)) return false;
  // An op of the `bide` device comes again, with the backing tensors.
  if (keys.has_backend(c10::BackendComponent::PrivateUse1Bit) && hasBideDevice()) return false;
  return (Tracer::defersOn(c10::kCUDA) && keys.has_backend(c10::BackendComponent::CUDABit)) ||
         (Tracer::defersOn(c10::kCPU) && keys.has_backend(c10::BackendComponent::CPUBit));
}

c10::DeviceType deferredType() { return Tracer::defersOn(c10::kCPU) ? c10::kCPU : c10::kCUDA; }

const char* describe(EagerReason reason) {
  switch (reason) {
    case EagerReason::NotDeferrable: return "is not a deferrable op";
    case EagerReason::Arguments: return "cannot be deferred with these arguments";
    case EagerReason::Operands: return "cannot be deferred with these operands";
    case EagerReason::ReadAfterEachOp: return "was not deferred, since a value is read after every op";
    case EagerReason::NoRepeats: return "was not deferred, since the program does not repeat";
    case EagerReason::NewShapes: return "was new for these shapes";
    case EagerReason::ReadsHostMemory: break;
  }
  return "reads host memory";
}

/// Names the first tensor that keeps an op out of graphs, if one does.
std::string describeSharing(const OpInfo& op, const Stack& stack) BIDE_NEEDS_LOCK {
  for (size_t i = 0; i < op.arguments.size(); ++i) {
    for (const at::Tensor& tensor : tensorsIn(torch::jit::peek(stack, i, op.arguments.size()))) {
      bool isOperand = tensor.defined() && isPlain(tensor) && tensor.device().type() == deferredType() &&
                       !tensor.unsafeGetTensorImpl()->is_wrapped_number();
      if (const char* sharer = isOperand ? sharerOf(storageOf(tensor)) : nullptr) {
        return c10::str(": `", op.handle.schema().arguments()[i].name(), "`, ",
                        c10::getDtypeNames(tensor.scalar_type()).first, tensor.sizes(), ", shares its memory with ",
                        sharer);
      }
    }
  }
  return "";
}

std::unique_ptr<OpMeta> probe(const OpCall& call, RunKernel run) {
  if (!call.op.convolves) return learnByProbing(call, run);
  return learnByProbing(call, [&](Stack& stack) {
    TracerLock lock;
    if (!Tracer::get().settings().runsGpuKernels()) return run(stack);
    LaunchThread::get().runOnThread([&] { run(stack); }, call.device);
  });
}

/// Learns the rule for a large call from small ones.
void probeSmall(const OpCall& call, const ShapePattern& pattern, RunKernel run) {
  for (int sample = 0; sample < kSmallProbes; ++sample) {
    Stack arguments = smallArguments(call, pattern, sample);
    if (arguments.empty()) return;
    OpCall small(call.op, arguments, deferredType());
    if (!small.deferrable || ShapePattern(small).orderKey != pattern.orderKey) return;
    std::unique_ptr<OpMeta> meta = learnByProbing(small, run);
    TracerLock lock;
    if (meta) Tracer::get().learn(std::move(meta), ShapePattern(small));
  }
}

std::optional<EagerReason> reasonOf(Tracer::Verdict verdict) {
  if (verdict == Tracer::Verdict::RunEagerly) return EagerReason::Operands;
  if (verdict == Tracer::Verdict::ReadAfterEachOp) return EagerReason::ReadAfterEachOp;
  if (verdict == Tracer::Verdict::NoRepeats) return EagerReason::NoRepeats;
  return std::nullopt;
}

/// How many calls this one's event stands for. Where every op runs eagerly, logging each would slow them by a tenth.
int64_t callsToLog(EagerReason reason) {
  constexpr int64_t kCallsPerEvent = 31;
  thread_local int64_t calls = 0;
  if (reason != EagerReason::ReadAfterEachOp && reason != EagerReason::NoRepeats) return 1;
  return calls++ % kCallsPerEvent == 0 ? kCallsPerEvent : 0;
}

/// Returns the reason if the op has to run eagerly after all.
std::optional<EagerReason> defer(const OpInfo& op, Stack& stack, RunKernel run) {
  std::span<c10::IValue> arguments = std::span(stack).last(op.arguments.size());

  for (bool isRetry = false;; isRetry = true) {
    OpCall call(op, torch::jit::last(stack, arguments.size()), deferredType());
    if (!call.deferrable) return EagerReason::Arguments;
    OpMeta::Values returns;
    Tracer::Verdict verdict{};
    std::optional<ShapePattern> pattern;
    bool probes = false;
    {
      RECORD_FUNCTION("bide::record", c10::ArrayRef<const c10::IValue>());
      TracerLock lock;
      Tracer& tracer = Tracer::get();
      verdict = tracer.record(call, arguments, returns);
      if (verdict == Tracer::Verdict::NoMeta) {
        if (tracer.metas().infer(call, pattern.emplace(call))) continue;
        probes = tracer.settings().policy != Policy::Auto || isRetry ||
                 needsProbe(call,
                            {tracer.metas().timesLearned(*pattern), tracer.isInTrainingStep(), tracer.hasPendingOps()});
      }
    }
    if (std::optional<EagerReason> reason = reasonOf(verdict)) return reason;
    if (verdict == Tracer::Verdict::Retry) continue;
    if (!pattern) {
      torch::jit::drop(stack, arguments.size());
      for (c10::IValue& value : returns) stack.push_back(std::move(value));
      return std::nullopt;
    }
    auto runForReal = [&](Stack& real) { runEagerly(op, real, run, EagerReason::NewShapes); };
    // Nothing says that a custom op can stand zeros, or being run once more, nor that cuDNN can stand lengths of zero.
    probes &= !op.foreign && !op.baseName.starts_with("_cudnn_");
    if (probes) {
      probeSmall(call, *pattern, run);
      TracerLock lock;
      if (Tracer::get().metas().infer(call, *pattern)) continue;
    }
    std::unique_ptr<OpMeta> meta = probes ? probe(call, run) : nullptr;
    bool probed = meta != nullptr;
    if (!probed) meta = (op.foreign ? learnCustomOp : learnByRunning)(call, stack, runForReal);
    // What fails on zeros and not on the real values depends on values.
    if (probes && !probed) meta->deferrable = false;
    TracerLock lock;
    Tracer::get().learn(std::move(meta), *pattern);
    if (!probed) return std::nullopt;
  }
}

bool answerFromHost(Stack& stack) {
  std::optional<c10::Scalar> value;
  {
    TracerLock lock;
    Tracer::get().abortRegionCapture();
    Tracer::get().noteRead();
    value = Tracer::get().peek(stack.back().toTensor());
  }
  if (value) stack.back() = *value;
  return value.has_value();
}

void interceptForeign(const OpInfo& op, Stack& stack, RunKernel run) {
  std::optional<EagerReason> reason = EagerReason::NotDeferrable;
  if (op.collective)
    return interceptCollective(op, stack, deferredType(), [&] { runEagerly(op, stack, run, *reason); });
  if (op.wrapsCollective || hasPythonKernel(op.handle, deferredType())) {
    if (runInline(op, stack, run)) return;
  } else if (op.deferrable && !op.staysEager && op.handle.hasKernelForDispatchKey(c10::DispatchKey::Meta)) {
    reason = defer(op, stack, run);
  }
  if (reason) runEagerly(op, stack, run, *reason);
}

}  // namespace

void runEagerly(const OpInfo& op, Stack& stack, RunKernel run, EagerReason reason) {
  // As on a mask of the labels, between a forward pass and its backward.
  if (op.baseName == "nonzero" && op.arguments.size() == 1 && threadMayRecord()) {
    TracerLock lock;
    if (at::Tensor mask = Tracer::get().computeAside(stack.back().toTensor()); mask.defined()) stack.back() = mask;
  }
  Touched touched;
  for (size_t i = 0; i < op.arguments.size(); ++i) {
    const c10::IValue& argument = torch::jit::peek(stack, i, op.arguments.size());
    // A process group holds no tensors, but a barrier is taken to follow all work.
    if (op.collective && argument.isObject() && !absl::StrContains(op.name, "barrier")) continue;
    touched.add(argument, op.arguments[i].written || op.foreign);
  }
  bool transfers = op.baseName == "copy" && touched.gpu && touched.onHost;
  bool computes = op.counter != nullptr && !transfers;
  bool isOutermost = modeOfCaller() == ThreadMode::Record;
  bool mayHaveErrors = false;
  std::string detail;
  Transfer transfer(op, stack, touched.gpu && touched.onHost, isOutermost);
  std::optional<StoragesInUse> inUse(std::in_place);
  {
    TracerLock lock;
    Tracer& tracer = Tracer::get();
    tracer.abortRegionCapture();
    bool isCollective = op.collective || servesCollective();
    bool simulates = Tracer::defersOn(c10::kCPU) && tracer.settings().simulateGpu;
    if (!isCollective) tracer.noteThread();
    if (touched.gpu && Tracer::defersOn(c10::kCUDA)) tracer.enterStream(*touched.gpu);
    if (simulates) tracer.enterStream(c10::kCPU);
    Cause cause{computes ? describe(reason) : "read a value", &op.handle.operator_name(),
                reason == EagerReason::NewShapes};
    if (reason == EagerReason::Operands && !touched.small) detail = describeSharing(op, stack);
    if (op.collective) tracer.launchCollectives(cause);
    if (touched.hidden) tracer.materializeAll(cause);
    for (auto [storage, written] : touched.storages) {
      // An update that is being learned must not get ahead of a check that would stop it.
      if (isPrivateFile(*storage) || (written && cause.learning && tracer.hasPendingChecks()))
        tracer.materializeAll(cause);
      LazyStorage* buffer = LazyStorage::of(*storage);
      // Another thread's flush would change the storage under the kernel.
      if (buffer != nullptr && (written || tracer.isSharedByThreads())) {
        tracer.materialize(*buffer, cause);
      } else if (buffer != nullptr && (buffer->written || !buffer->input)) {
        tracer.finishWrites(*buffer, cause);
      }
      if (isCollective) markAsInCollective(*storage);
    }
    if (reason == EagerReason::ReadAfterEachOp) tracer.noteEagerOp();
    mayHaveErrors = tracer.mayHaveErrors();
    for (auto [storage, written] : touched.storages) {
      if (mayHaveErrors) tracer.beforeRead(*storage);
      inUse->add(*storage);
    }
    if (transfer.needsFinish()) transfer.prepare(tracer);
    if (simulates) simulated::beginLaunch(tracer.stream().id());
    mayHaveErrors &= !computes && (touched.gpu || simulates);
  }

  std::optional<TimedEvent> event;
  if (isOutermost && computes) {
    bool hostWork = !touched.gpu && (op.random || touched.small);
    count(hostWork ? counterOf(Metric::HostOps) : *op.counterOn(touched.gpu.has_value()));
    if (int64_t calls = callsToLog(reason); calls != 0 && !hostWork && (!op.library || !detail.empty()))
      event.emplace(EventKind::Fallback, Cause{describe(reason), &op.handle.operator_name()}.str() + detail)
          .standFor(calls);
  } else if (isOutermost && touched.gpu && (op.readsValue || transfers)) {
    event.emplace(EventKind::Wait, op.readsValue ? kValueWasRead : "a tensor was copied between the host and the GPU");
  }
  {
    ThreadModeGuard eager(ThreadMode::Eager);
    bool served = std::exchange(servesCollective(), op.collective || servesCollective());
    auto restore = c10::make_scope_exit([&] { servesCollective() = served; });
    op.collective ? runCollective(op, stack, touched.gpu ? c10::kCUDA : c10::kCPU, run) : transfer.run(stack, run);
  }
  event.reset();
  if (!mayHaveErrors && !transfer.needsFinish()) return;
  inUse.reset();
  TracerLock lock;
  if (transfer.needsFinish()) transfer.finish(Tracer::get());
  // A read has waited for the GPU, whose other checks are known only now.
  if (mayHaveErrors) Tracer::get().raiseErrors();
}

bool runIfResting(const OpInfo& op, c10::DispatchKeySet keys, std::span<const c10::IValue> arguments,
                  c10::function_ref<void()> run) {
  if (op.indexes || op.random || op.decompose != nullptr || !isRelevant(keys) || !threadMayRecord()) return false;
  std::optional<EagerReason> reason;
  StoragesInUse inUse;
  c10::Device device = arguments[0].toTensor().defined() ? arguments[0].toTensor().device() : c10::kMeta;
  {
    TracerLock lock;
    bool tracksGradients = false;
    bool isSmall = device.is_cpu();
    for (const c10::IValue& argument : arguments) {
      if (!argument.isTensor()) continue;
      const at::Tensor& tensor = argument.toTensor();
      if (!isPlain(tensor) || LazyStorage::of(storageOf(tensor)) != nullptr || isPrivateFile(storageOf(tensor)) ||
          (tensor.device() != device && !tensor.unsafeGetTensorImpl()->is_wrapped_number()))
        return false;
      tracksGradients |= tensor.requires_grad();
      isSmall &= tensor.dim() == 0;
      inUse.add(storageOf(tensor));
    }
    if (isSmall || !Tracer::defersOn(device.type())) return false;
    std::optional<Tracer::Verdict> verdict =
        Tracer::get().rest(device, tracksGradients && c10::GradMode::is_enabled(), op.readsValue);
    if (!verdict) return false;
    reason = reasonOf(*verdict);
  }
  if (!op.readsValue) count(*op.counterOn(device.is_cuda()));
  std::optional<TimedEvent> event;
  if (int64_t calls = callsToLog(*reason); calls != 0 && op.readsValue) {
    event.emplace(EventKind::Wait, kValueWasRead).standFor(calls);
  } else if (calls != 0 && !op.library) {
    event.emplace(EventKind::Fallback, Cause{describe(*reason), &op.handle.operator_name()}.str()).standFor(calls);
  }
  ThreadModeGuard eager(ThreadMode::Eager);
  run();
  return true;
}

Shortcut recordIfKnown(const OpInfo& op, c10::DispatchKeySet keys, std::span<c10::IValue> arguments,
                       OpMeta::Values& returns) {
  if (!isRelevant(keys) || !threadMayRecord()) return {};
  OpCall call(op, c10::ArrayRef<c10::IValue>(arguments.data(), arguments.size()), deferredType());
  if (!call.deferrable) return {};
  RECORD_FUNCTION("bide::record", c10::ArrayRef<const c10::IValue>());
  TracerLock lock;
  Tracer::Verdict verdict = Tracer::get().record(call, arguments, returns);
  return {verdict == Tracer::Verdict::Recorded, reasonOf(verdict)};
}

void intercept(const OpInfo& op, c10::DispatchKeySet keys, Stack& stack, RunKernel run) {
  if (threadMode() == ThreadMode::Bypass || !isRelevant(keys) || at::in_parallel_region()) return run(stack);
  if (!threadMayRecord())
    return CleanDispatch::isInherited() ? run(stack) : runEagerly(op, stack, run, EagerReason::NotDeferrable);
  if (op.foreign) return interceptForeign(op, stack, run);
  auto record = [&](Stack& arguments) {
    if (std::optional<EagerReason> reason = op.deferrable ? defer(op, arguments, run) : EagerReason::NotDeferrable)
      runEagerly(op, arguments, run, *reason);
  };
  if (op.readsValue && (answerFromHost(stack) || runIfResting(op, keys, {&stack.back(), 1}, [&] { run(stack); })))
    return;
  if (op.decompose == nullptr || op.isOverriddenOn(deferredType())) return record(stack);
  // Autocast has had its say on the op itself, and must not cast the ops that stand for it.
  c10::impl::ExcludeDispatchKeyGuard noCasts(c10::autocast_dispatch_keyset);
  if (!op.decompose(stack, record)) record(stack);
}

}  // namespace bide
