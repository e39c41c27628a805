#include "tracer/dispatch/decompose_sequences.h"

#include <ATen/ops/_ctc_loss.h>
#include <ATen/ops/_ctc_loss_backward.h>

#include "runtime/streams.h"
#include "tracer/record/tracer.h"

namespace bide {
namespace {

/// PyTorch does this with an event, which misses a call that is pending.
void followLastDraw(c10::Device device) BIDE_NEEDS_LOCK {
  static auto* const kLastStreams = new std::unordered_map<c10::Device, c10::Stream>;
  Tracer::get().enterStream(device);
  c10::Stream current = currentStream(device);
  orderAfter(std::exchange(kLastStreams->try_emplace(device, current).first->second, current), current);
}

/// Replaces the two tensors of lengths by copies on the host that no graph has. False for any that eager may refuse.
bool copyLengths(std::span<c10::IValue> lengths) {
  auto suits = [](const c10::IValue& value) {
    return isPlain(value.toTensor()) && c10::isIntegralType(value.toTensor().scalar_type(), /*includeBool=*/false);
  };
  if (!std::ranges::all_of(lengths, suits)) return false;
  {
    // A replay would take them for constants.
    TracerLock lock;
    Tracer::get().abortRegionCapture();
  }
  ThreadModeGuard eager(ThreadMode::Eager);
  for (c10::IValue& value : lengths) {
    value = value.toTensor().to(c10::kCPU, c10::kLong, /*non_blocking=*/false, /*copy=*/true,
                                c10::MemoryFormat::Contiguous);
  }
  return true;
}

c10::IntArrayRef listIn(const c10::IValue& lengths) {
  return {lengths.toTensor().const_data_ptr<int64_t>(), static_cast<size_t>(lengths.toTensor().numel())};
}

}  // namespace

bool decomposeRecurrence(torch::jit::Stack& stack, RunKernel record) {
  enum : uint8_t { kInput, kDropout = 11, kTrain, kState = 15, kCount };
  std::span<c10::IValue> arguments = std::span(stack).last(kCount);
  if (arguments[kTrain].toBool() && arguments[kDropout].toDouble() != 0) {
    TracerLock lock;
    followLastDraw(arguments[kInput].toTensor().device());
  } else {
    arguments[kState] = {};
  }
  record(stack);
  return true;
}

bool decomposeCtcLoss(torch::jit::Stack& stack, RunKernel /*record*/) {
  enum : uint8_t { kScores, kTargets, kInputLengths, kTargetLengths, kBlank, kZeroInfinity, kCount };
  std::span<c10::IValue> arguments = std::span(stack).last(kCount);
  if (!copyLengths(arguments.subspan(kInputLengths, 2))) return false;
  auto [losses, alphas] =
      at::_ctc_loss(arguments[kScores].toTensor(), arguments[kTargets].toTensor(), listIn(arguments[kInputLengths]),
                    listIn(arguments[kTargetLengths]), arguments[kBlank].toInt(), arguments[kZeroInfinity].toBool());
  torch::jit::drop(stack, kCount);
  torch::jit::push(stack, std::move(losses), std::move(alphas));
  return true;
}

bool decomposeCtcLossBackward(torch::jit::Stack& stack, RunKernel /*record*/) {
  enum : uint8_t { kGrad, kScores, kTargets, kInputLengths, kTargetLengths, kLosses, kAlphas, kBlank, kZero, kCount };
  std::span<c10::IValue> arguments = std::span(stack).last(kCount);
  if (!copyLengths(arguments.subspan(kInputLengths, 2))) return false;
  at::Tensor gradient = at::_ctc_loss_backward(
      arguments[kGrad].toTensor(), arguments[kScores].toTensor(), arguments[kTargets].toTensor(),
      listIn(arguments[kInputLengths]), listIn(arguments[kTargetLengths]), arguments[kLosses].toTensor(),
      arguments[kAlphas].toTensor(), arguments[kBlank].toInt(), arguments[kZero].toBool());
  torch::jit::drop(stack, kCount);
  stack.emplace_back(std::move(gradient));
  return true;
}

bool readyCtcLengths(const OpInfo& op, torch::jit::Stack& stack) {
  enum : uint8_t { kScores, kInputLengths = 2 };
  // It fetches them from a GPU by an op.
  if (!Tracer::defersOn(c10::kCPU)) return true;
  std::span<c10::IValue> arguments = std::span(stack).last(op.arguments.size());
  std::span<c10::IValue> lengths = arguments.subspan(kInputLengths, 2);
  auto isOnHost = [](const c10::IValue& value) { return value.toTensor().is_cpu(); };
  return isOnHost(arguments[kScores]) && std::ranges::all_of(lengths, isOnHost) && copyLengths(lengths);
}

}  // namespace bide
