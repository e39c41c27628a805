#include "tracer/dispatch/transfer.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/StreamGuard.h>

#include "runtime/streams.h"
#include "tracer/dispatch/collectives.h"

namespace bide {

Transfer::Transfer(const OpInfo& op, const torch::jit::Stack& stack, bool involvesHost, bool isOutermost)
    : isForeign_(op.foreign && !onlyExchangesTensors(op)), isOutermost_(isOutermost) {
  if (!Tracer::defersOn(c10::kCUDA)) return;
  if (involvesHost || isForeign_) kind_ = Kind::Async;
  if (op.readsValue && stack.back().toTensor().is_cuda()) {
    kind_ = Kind::Read;
    onGpu_ = stack.back().toTensor();
  } else if (involvesHost && op.name == "copy_" && !stack.back().toBool()) {
    const at::Tensor& to = stack.end()[-3].toTensor();
    const at::Tensor& from = stack.end()[-2].toTensor();
    kind_ = to.is_cpu() ? Kind::Read : Kind::Upload;
    onGpu_ = to.is_cpu() ? from : to;
    onHost_ = to.is_cpu() ? to : from;
  }
  // These may end without a wait.
  if (onGpu_.defined() && (!isPlain(onGpu_) || onGpu_.numel() == 0 || (onHost_.defined() && onHost_.numel() == 0)))
    kind_ = Kind::Async;
}

bool Transfer::canStage() const {
  // Whether a copy waits decides which device converts, and they differ on values out of range.
  return isPlain(onHost_) && onHost_.scalar_type() == onGpu_.scalar_type();
}

void Transfer::prepare(Tracer& tracer) {
  if (kind_ == Kind::Async && isForeign_) tracer.payBackWaits();
  if (!isOutermost_ || tracer.isSharedByThreads() || !gpu::isInPrimaryContext()) return;
  int64_t stagedBytes = 0;
  if (kind_ == Kind::Read) {
    if (const LazyStorage* buffer = LazyStorage::of(storageOf(onGpu_))) finished_ = buffer->known.finished;
    isShortened_ = finished_ && tracer.waits().maySkip();
  } else if (kind_ == Kind::Upload && canStage()) {
    stagedBytes = static_cast<int64_t>(onHost_.nbytes());
    isShortened_ = tracer.waits().mayStage(stagedBytes);
  }
  if (isShortened_) tracer.waits().skip(tracer.stream(), /*hasPendingOps=*/false, stagedBytes);
}

void Transfer::run(torch::jit::Stack& stack, RunKernel kernel) {
  if (!isShortened_) return kernel(stack);
  if (kind_ == Kind::Read) {
    c10::Stream stream = readingStream(onGpu_.device());
    finished_->block(stream);
    c10::StreamGuard guard(stream);
    return kernel(stack);
  }
  {
    CleanDispatch clean;
    onHost_ = at::empty_like(onHost_, onHost_.options().pinned_memory(true)).copy_(onHost_);
  }
  stack.end()[-2] = onHost_;
  stack.back() = true;
  kernel(stack);
}

void Transfer::finish(Tracer& tracer) {
  if (tracer.stream().device_type() != c10::kCUDA) return;
  if (kind_ == Kind::Async) return tracer.waits().noteAsyncWork(tracer.stream());
  if (!isShortened_) {
    if (!tracer.isSharedByThreads()) tracer.waits().noteWholeWait();
    return;
  }
  if (kind_ != Kind::Upload) return;
  tracer.waits().extendSkip(tracer.stream());
  auto bytes = static_cast<int64_t>(onGpu_.storage().nbytes());
  bool isWholeCopy = std::cmp_equal(onHost_.nbytes(), bytes) && Layout::of(onHost_) == Layout::of(onGpu_);
  if (isWholeCopy && bytes <= KnownContents::kMaxBytesOnHost &&
      c10::isIntegralType(onGpu_.scalar_type(), /*includeBool=*/true))
    tracer.watch(storageOf(onGpu_), {.onHost = onHost_});
}

}  // namespace bide
