#include "tracer/dispatch/custom_ops.h"

#include <ATen/ops/empty_strided.h>

#include "tracer/record/tracer.h"

namespace bide {
namespace {

using torch::jit::Stack;

/// Nothing if the fake kernel fails, as it does where sizes depend on values.
std::optional<Tensors> fakeResults(const OpCall& call) {
  CleanDispatch clean;
  Stack stack = copyArguments(call);
  for (size_t i = 0; i < call.operands.size(); ++i) {
    const at::Tensor& real = *call.operands[i];
    setArgument(stack, call.operandPlaceholders[i],
                at::empty_strided(real.sizes(), real.strides(), real.options().device(c10::kMeta)));
  }
  try {
    call.op.handle.callBoxed(stack);
  } catch (const std::exception&) {
    return std::nullopt;
  }
  return tensorsIn(stack);
}

/// A kernel on a GPU may take its seed from the CPU's generator.
std::string randomState(c10::Device device) {
  CleanDispatch clean;
  std::string bytes;
  for (c10::Device each : {c10::Device(c10::kCPU), device}) {
    at::Tensor state = at::globalContext().defaultGenerator(each).get_state();
    bytes.append(static_cast<const char*>(state.const_data_ptr()), state.nbytes());
  }
  return bytes;
}

}  // namespace

bool runInline(const OpInfo& op, Stack& stack, RunKernel run) {
  // A region would leave the Python out.
  {
    TracerLock lock;
    Tracer::get().abortRegionCapture();
  }
  if (op.wrapsCollective) {
    run(stack);
    return true;
  }
  Watched outcome = op.staysEager ? Watched::NotRun : frontend().runWatched([&] { run(stack); });
  if (outcome == Watched::LeftPyTorch) op.staysEager = true;
  return outcome != Watched::NotRun;
}

std::unique_ptr<OpMeta> learnCustomOp(const OpCall& call, Stack& stack, RunKernel run) {
  const OpInfo& op = call.op;
  std::optional<Tensors> fakes = fakeResults(call);
  std::string before = randomState(call.device);
  std::unique_ptr<OpMeta> meta = learnByRunning(call, stack, run);
  auto isAlike = [](const at::Tensor& a, const at::Tensor& b) {
    return a.defined() == b.defined() && (!a.defined() || a.sizes() == b.sizes());
  };
  Tensors results = tensorsIn(torch::jit::last(stack, op.handle.schema().returns().size()));
  if (!fakes || !std::ranges::equal(*fakes, results, isAlike) || randomState(call.device) != before)
    op.staysEager = true;
  meta->deferrable &= !op.staysEager;
  return meta;
}

}  // namespace bide
