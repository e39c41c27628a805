#include "tracer/record/host_waits.h"

#include "runtime/base/metrics.h"
#include "runtime/streams.h"

namespace bide {
namespace {

/// Between two waits. PyTorch keeps pinned memory for good.
constexpr int64_t kMaxStagedBytes = int64_t{128} << 20;

void await(std::shared_ptr<c10::Event>& event) {
  if (event) std::exchange(event, nullptr)->synchronize();
}

}  // namespace

bool HostWaits::mayStage(int64_t bytes) const { return maySkip() && stagedBytes_ + bytes <= kMaxStagedBytes; }

void HostWaits::skip(c10::Stream stream, bool hasPendingOps, int64_t stagedBytes) {
  count(Metric::WaitsSkipped);
  awaitAsyncWork();
  owed_ = recordEvent(stream);
  owesPendingOps_ |= hasPendingOps;
  if (std::exchange(hasFlushed_, false)) {
    await(pace_);
    pace_ = owed_;
    stagedBytes_ = 0;
  }
  stagedBytes_ += stagedBytes;
}

void HostWaits::extendSkip(c10::Stream stream) { owed_ = recordEvent(stream); }

void HostWaits::awaitAsyncWork() { await(asyncWork_); }

void HostWaits::noteWholeWait() {
  asyncWork_ = owed_ = pace_ = nullptr;
  stagedBytes_ = 0;
  hasUnseenWork_ = false;
}

void HostWaits::noteAsyncWork(c10::Stream stream) { asyncWork_ = recordEvent(stream); }

void HostWaits::noteFlush(c10::Stream stream) {
  hasFlushed_ = true;
  if (std::exchange(owesPendingOps_, false)) extendSkip(stream);
}

void HostWaits::payBack() { await(owed_); }

}  // namespace bide
