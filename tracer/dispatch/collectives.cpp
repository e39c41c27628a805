#include "tracer/dispatch/collectives.h"

#include <absl/container/flat_hash_set.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "runtime/streams.h"
#include "tracer/record/tracer.h"

namespace bide {
namespace {

using torch::jit::Stack;

/// `signature` holds all else that decides whether a process group refuses the call.
void standIn(const at::Tensor& /*token*/, at::TensorList /*written*/, at::TensorList /*read*/,
             std::string_view /*signature*/) {}

TORCH_LIBRARY_FRAGMENT(bide, library) {
  library.def("collective(Tensor(a!) token, Tensor(b!)[] written, Tensor[] read, str signature) -> ()");
  for (c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA})
    library.impl("collective", torch::dispatch(key, standIn));
}

const OpInfo& nodeOp() {
  static const auto* const kOp = new OpInfo(c10::Dispatcher::singleton().findSchemaOrThrow("bide::collective", ""));
  return *kOp;
}

template <typename Class>
bool holds(const c10::IValue& value) {
  return value.isCustomClass() && value.type() == c10::getCustomClassType<c10::intrusive_ptr<Class>>();
}

std::string backendOf(const c10::IValue& group, c10::DeviceType device) {
  return group.toCustomClass<c10d::ProcessGroup>()->getBackend(device)->getBackendName();
}

/// Nothing if the call involves a backend that may be written in Python, or a tensor inside an object.
std::optional<std::string> signatureOf(const OpInfo& op, c10::ArrayRef<c10::IValue> arguments, c10::DeviceType device) {
  std::ostringstream text;
  text << op.name;
  for (const c10::IValue& argument : arguments) {
    if (holds<c10d::ProcessGroup>(argument)) {
      std::string backend = backendOf(argument, device);
      if (backend != "gloo" && backend != "nccl") return std::nullopt;
      text << ' ' << backend << ' ' << argument.toCustomClass<c10d::ProcessGroup>()->getSize();
    } else if (holds<c10d::ReduceOp>(argument)) {
      c10d::ReduceOp::RedOpType kind = *argument.toCustomClass<c10d::ReduceOp>();
      if (kind == c10d::ReduceOp::PREMUL_SUM) return std::nullopt;
      text << ' ' << static_cast<int>(kind);
    } else if (!argument.isTensor() && !argument.isTensorList()) {
      text << ' ' << argument;
    }
  }
  return text.str();
}

/// Both backends sum any contiguous tensor of floats. DDP's buckets have many sizes, and a cut at the first of each
/// would store what autograd has saved, and leave the optimizer's state in the midst of that memory.
bool isSureToBeAccepted(const OpInfo& op, c10::ArrayRef<c10::IValue> arguments) {
  Tensors tensors = tensorsIn(arguments);
  auto sums = [](const c10::IValue& argument) {
    return holds<c10d::ReduceOp>(argument) && *argument.toCustomClass<c10d::ReduceOp>() == c10d::ReduceOp::SUM;
  };
  return op.name == "c10d::allreduce_" && tensors.size() == 1 && tensors[0].is_contiguous() &&
         tensors[0].is_floating_point() && tensors[0].element_size() > 1 && std::ranges::any_of(arguments, sums);
}

class DeferredCollective final : public Collective {
 public:
  DeferredCollective(const OpInfo& op, c10::ArrayRef<c10::IValue> arguments)
      : op_(op.handle), arguments_(arguments.vec()) {
    // It must not keep the user's tensors alive.
    for (c10::IValue& argument : arguments_) {
      if (argument.isTensorList()) argument = std::vector<at::Tensor>(argument.toListRef().size());
      if (argument.isTensor()) argument = at::Tensor();
    }
  }

  void start(std::span<const at::Tensor> operands) override {
    TORCH_CHECK(!arguments_.empty(), "bide: the result of a collective was lost to an earlier error");
    Stack stack = std::exchange(arguments_, {});
    auto operand = std::next(operands.begin());
    for (c10::IValue& argument : stack) {
      if (argument.isTensor()) argument = *operand++;
      if (!argument.isTensorList()) continue;
      auto first = std::exchange(operand, operand + std::ssize(argument.toListRef()));
      argument = std::vector<at::Tensor>(first, operand);
    }
    withoutInterpreter([&] { op_.callBoxed(stack); });
    // NCCL has none for a call that it has put on the current stream.
    if (stack.back().isObject()) work_ = stack.back().toCustomClass<c10d::Work>();
  }

  void wait() override {
    if (work_) withoutInterpreter([&] { std::exchange(work_, {})->wait(); });
  }

 private:
  static void withoutInterpreter(c10::function_ref<void()> action) {
    auto resume = c10::make_scope_exit([suspended = frontend().suspend()] { frontend().resume(suspended); });
    action();
  }

  c10::OperatorHandle op_;
  Stack arguments_;
  c10::intrusive_ptr<c10d::Work> work_;
};

class RecordedWork final : public c10d::Work {
 public:
  explicit RecordedWork(std::vector<at::Tensor> results) : results_(std::move(results)) { finish(); }

  std::vector<at::Tensor> result() override { return results_; }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    TracerLock lock;
    if (Tracer::defersOn(results_.front().device().type())) Tracer::get().enterStream(results_.front().device());
    return true;
  }
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results_);
    return future;
  }

 private:
  std::vector<at::Tensor> results_;
};

/// The arguments of the collective's node, or none if it cannot have one now.
Stack nodeFor(const OpInfo& op, c10::ArrayRef<c10::IValue> arguments, c10::DeviceType scope) BIDE_NEEDS_LOCK {
  Tracer& tracer = Tracer::get();
  if (!onlyExchangesTensors(op) || !tracer.isBeforeEndOfStep() || tracer.collectives().hasEagerUnderWay() ||
      tracer.collectives().isCoalescing())
    return {};
  Tensors written = tensorsIn(arguments.slice(0, 1));
  Tensors read = tensorsIn(arguments.slice(1));
  // On another stream, it would end the graph in any case.
  if (written.empty() || written[0].device().type() != scope || currentStream(written[0].device()) != tracer.stream())
    return {};
  std::optional<std::string> signature = signatureOf(op, arguments, scope);
  if (!signature) return {};
  return {tracer.collectives().token(written[0].device()), at::TensorList(written), at::TensorList(read), *signature};
}

}  // namespace

bool onlyExchangesTensors(const OpInfo& op) {
  static const absl::flat_hash_set<std::string> kNames{"c10d::allreduce_",
                                                       "c10d::allreduce_coalesced_",
                                                       "c10d::broadcast_",
                                                       "c10d::_allgather_base_",
                                                       "c10d::allgather_into_tensor_coalesced_",
                                                       "c10d::_reduce_scatter_base_",
                                                       "c10d::reduce_scatter_tensor_coalesced_",
                                                       "c10d::alltoall_base_"};
  return kNames.contains(op.name);
}

void interceptCollective(const OpInfo& op, Stack& stack, c10::DeviceType scope, c10::function_ref<void()> runNow) {
  c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, op.arguments.size());
  Stack node;
  std::optional<OpCall> call;
  Tracer::Verdict verdict = Tracer::Verdict::RunEagerly;
  auto learn = [&]() BIDE_NEEDS_LOCK {
    Tracer::get().learn(learnByRunning(*call, node, [](Stack&) {}), ShapePattern(*call));
  };
  {
    TracerLock lock;
    Tracer& tracer = Tracer::get();
    tracer.abortRegionCapture();
    node = nodeFor(op, arguments, scope);
    OpMeta::Values none;
    if (!node.empty() && call.emplace(nodeOp(), node, scope).deferrable) verdict = tracer.record(*call, node, none);
    if (verdict == Tracer::Verdict::NoMeta && isSureToBeAccepted(op, arguments)) {
      learn();
      verdict = tracer.record(*call, node, none);
    }
    if (verdict == Tracer::Verdict::Recorded) tracer.attach(std::make_shared<DeferredCollective>(op, arguments));
  }
  if (verdict == Tracer::Verdict::Recorded) {
    count(*op.counter);
    // Before its `Work`, it may return its first argument.
    torch::jit::drop(stack, op.arguments.size() + 1 - op.handle.schema().returns().size());
    stack.emplace_back(c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<RecordedWork>(node[1].toTensorVector())));
    return;
  }
  runNow();
  // Any other is deferred only once it has been accepted, so that a refusal comes at the call.
  if (verdict != Tracer::Verdict::NoMeta) return;
  TracerLock lock;
  learn();
}

void runCollective(const OpInfo& op, Stack& stack, c10::DeviceType device, RunKernel run) {
  bool isGloo = std::ranges::any_of(torch::jit::last(stack, op.arguments.size()), [&](const c10::IValue& argument) {
    return holds<c10d::ProcessGroup>(argument) && backendOf(argument, device) == "gloo";
  });
  run(stack);
  if (!isGloo || op.handle.schema().returns().empty() || !holds<c10d::Work>(stack.back())) return;
  c10::intrusive_ptr<c10d::Work> work = stack.back().toCustomClass<c10d::Work>();
  // These use no worker.
  if (!work || c10d::isP2POp(work->retrieveOpType())) return;
  TracerLock lock;
  Tracer::get().collectives().noteEager([weak = c10::weak_intrusive_ptr<c10d::Work>(work)] {
    c10::intrusive_ptr<c10d::Work> held = weak.lock();
    return !held || held->isCompleted();
  });
}

}  // namespace bide
