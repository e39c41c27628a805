#include "tracer/intercept.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include "tracer/tracer.h"

namespace bide {
namespace {

using torch::jit::Stack;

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
  const Tracer& tracer = Tracer::get();
  return (tracer.defersOn(c10::kCUDA) && keys.has_backend(c10::BackendComponent::CUDABit)) ||
         (tracer.defersOn(c10::kCPU) && keys.has_backend(c10::BackendComponent::CPUBit));
}

c10::DeviceType deferredType() { return Tracer::get().defersOn(c10::kCPU) ? c10::kCPU : c10::kCUDA; }

constexpr const char* kCannotWait = "is not an op that can wait";
constexpr const char* kPointless = "was not deferred, since a value is read after every op";
constexpr const char* kNew = "was new for these shapes";

/// Under `auto`, an op is learned from its first real run, which costs nothing extra, except in these cases.
bool needsProbe(const Invocation& call, int timesLearned, const Tracer& tracer) {
  // A bad index would end the CUDA context.
  if (call.op.random || (call.op.indexes && call.device.is_cuda())) return true;
  // The plan that cuDNN makes must be on the thread that will need it, unless the shapes do not come again.
  constexpr int kShapesOfNetwork = 64;
  if (call.op.convolves && call.device.is_cuda() && timesLearned < kShapesOfNetwork) return true;
  // A cut would store all that autograd has saved, and the first step would need as much memory as eager's.
  if (call.device.is_cuda() && (tracer.isInTrainingStep() || call.buildsAutogradGraph())) return true;
  // The ops that follow would find their operands ready and run at once, so each step would teach only one of them.
  if (std::ranges::all_of(call.operands, [](const at::Tensor* operand) { return operand->dim() == 0; })) return true;
  // Only its sizes are new. A real run would cut the graph, in every step of a loop whose sizes keep changing.
  constexpr int64_t kFewElements = 1 << 18;
  int64_t elements = 0;
  for (const at::Tensor* operand : call.operands) elements += operand->numel();
  if (elements <= kFewElements) return timesLearned >= 1;
  return timesLearned >= 2 && tracer.hasPendingOps() && !call.op.convolves;
}

std::unique_ptr<Signature> probe(const Invocation& call, RunKernel run) {
  if (!call.op.convolves) return learnByProbing(call, run);
  return learnByProbing(call, [&](Stack& stack) {
    TracerLock lock;
    if (!Tracer::get().settings().runsGpuKernels()) return run(stack);
    Launcher::get().runErrand([&] { run(stack); }, call.device);
  });
}

/// Returns the reason if the op has to run at once after all.
const char* defer(const OpInfo& op, Stack& stack, RunKernel run) {
  Tracer& tracer = Tracer::get();
  std::span<c10::IValue> arguments = std::span(stack).last(op.arguments.size());

  for (bool isRetry = false;; isRetry = true) {
    Invocation call(op, torch::jit::last(stack, arguments.size()), deferredType());
    if (!call.deferrable) return "cannot wait with these arguments";
    Signature::Values returns;
    Tracer::Verdict verdict{};
    std::optional<Outline> outline;
    bool probes = false;
    {
      RECORD_FUNCTION("bide::record", c10::ArrayRef<const c10::IValue>());
      TracerLock lock;
      verdict = tracer.record(call, arguments, returns);
      if (verdict == Tracer::Verdict::Unknown) {
        if (tracer.signatures().foretell(call, outline.emplace(call))) continue;
        probes = tracer.settings().policy != Policy::Auto || isRetry ||
                 needsProbe(call, tracer.signatures().timesLearned(*outline), tracer);
      }
    }
    if (verdict == Tracer::Verdict::AtOnce) return "cannot wait with these operands";
    if (verdict == Tracer::Verdict::Pointless) return kPointless;
    if (verdict == Tracer::Verdict::TryAgain) continue;
    if (!outline) {
      torch::jit::drop(stack, arguments.size());
      for (c10::IValue& value : returns) stack.push_back(std::move(value));
      return nullptr;
    }
    auto runForReal = [&](Stack& real) { runAtOnce(op, real, run, kNew); };
    std::unique_ptr<Signature> signature = probes ? probe(call, run) : nullptr;
    bool probed = signature != nullptr;
    if (!probed) signature = learnByRunning(call, stack, runForReal);
    // What fails on zeros and not on the real values depends on values.
    if (probes && !probed) signature->deferrable = false;
    TracerLock lock;
    tracer.learn(std::move(signature), *outline);
    if (!probed) return nullptr;
  }
}

bool answerFromHost(Stack& stack) {
  std::optional<c10::Scalar> value;
  {
    TracerLock lock;
    Tracer::get().spoilRegion();
    Tracer::get().noteRead();
    value = Tracer::get().peek(stack.back().toTensor());
  }
  if (value) stack.back() = *value;
  return value.has_value();
}

}  // namespace

void runAtOnce(const OpInfo& op, Stack& stack, RunKernel run, const char* reason) {
  Tracer& tracer = Tracer::get();
  Touched touched;
  for (size_t i = 0; i < op.arguments.size(); ++i) {
    touched.add(torch::jit::peek(stack, i, op.arguments.size()), op.arguments[i].written);
  }
  bool transfers = op.family == "copy" && touched.gpu && touched.onHost;
  bool computes = op.counter != nullptr && !transfers;
  bool isOutermost = modeOfCaller() == ThreadMode::Record;
  bool watchesErrors = false;
  {
    TracerLock lock;
    tracer.spoilRegion();
    if (touched.gpu && tracer.defersOn(c10::kCUDA)) tracer.enterStream(*touched.gpu);
    Cause cause{computes ? reason : "read a value", &op.handle.operator_name(), reason == kNew};
    if (touched.hidden) tracer.settleAll(cause);
    for (auto [storage, written] : touched.storages) {
      if (isPrivateFile(*storage)) tracer.settleAll(cause);
      Buffer* buffer = Buffer::of(*storage);
      if (buffer != nullptr && (written || buffer->written || !buffer->input)) tracer.settle(*buffer, cause);
      if (op.collective || servesCollective()) markAsInCollective(*storage);
    }
    if (reason == kPointless) tracer.noteOpAtOnce();
    watchesErrors = !tracer.errors().empty();
    if (watchesErrors) {
      for (auto [storage, written] : touched.storages) tracer.errors().raiseFor(storage);
      if (computes) tracer.errors().noteUse();
    }
  }
  std::optional<JournalEvent> event;
  if (isOutermost && computes) {
    bool hostWork = !touched.gpu && (op.random || touched.small);
    count(hostWork ? counterOf(Metric::HostOps) : *op.counterOn(touched.gpu.has_value()));
    if (!hostWork && !op.library) event.emplace(EventKind::Fallback, Cause{reason, &op.handle.operator_name()}.str());
  }
  {
    ThreadModeGuard atOnce(ThreadMode::AtOnce);
    bool served = std::exchange(servesCollective(), op.collective || servesCollective());
    auto restore = c10::make_scope_exit([&] { servesCollective() = served; });
    run(stack);
  }
  // A read has waited for the GPU, whose checks are known only now.
  if (!watchesErrors || !touched.gpu) return;
  TracerLock lock;
  for (auto [storage, written] : touched.storages) tracer.errors().raiseFor(storage);
}

bool recordIfKnown(const OpInfo& op, c10::DispatchKeySet keys, std::span<c10::IValue> arguments,
                   Signature::Values& returns) {
  if (modeOfCaller() != ThreadMode::Record || !isRelevant(keys) || at::in_parallel_region()) return false;
  Invocation call(op, c10::ArrayRef<c10::IValue>(arguments.data(), arguments.size()), deferredType());
  if (!call.deferrable) return false;
  RECORD_FUNCTION("bide::record", c10::ArrayRef<const c10::IValue>());
  TracerLock lock;
  return Tracer::get().record(call, arguments, returns) == Tracer::Verdict::Recorded;
}

void intercept(const OpInfo& op, c10::DispatchKeySet keys, Stack& stack, RunKernel run) {
  ThreadMode mode = modeOfCaller();
  if (mode == ThreadMode::Bypass || !isRelevant(keys) || at::in_parallel_region()) return run(stack);
  if (mode == ThreadMode::AtOnce) return runAtOnce(op, stack, run, kCannotWait);
  auto record = [&](Stack& arguments) {
    if (const char* reason = op.deferrable ? defer(op, arguments, run) : kCannotWait)
      runAtOnce(op, arguments, run, reason);
  };
  if (op.readsValue && answerFromHost(stack)) return;
  if (op.takeApart == nullptr || !op.takeApart(stack, record)) record(stack);
}

}  // namespace bide
