#include "tracer/record/stream_order.h"

#include <algorithm>

#include "runtime/streams.h"

namespace bide {
namespace {

/// Threads end unseen, so only the latest are remembered.
constexpr size_t kMaxThreads = 64;

}  // namespace

void StreamOrder::enter(c10::Stream stream) {
  ThreadId thread = currentThread();
  std::erase_if(uses_, [&](const Use& use) {
    if (!mayBeSameThread(use.thread, thread)) return false;
    orderAfter(use.stream, stream);
    return true;
  });
  uses_.push_back({thread, stream});
  if (uses_.size() > kMaxThreads) uses_.pop_front();
}

bool StreamOrder::hasLeftStream() const {
  return std::ranges::any_of(uses_, [](const Use& use) {
    return mayBeSameThread(use.thread, currentThread()) && use.stream != currentStream(use.stream.device());
  });
}

void StreamOrder::settle() {
  std::erase_if(uses_, [](const Use& use) {
    if (!mayBeSameThread(use.thread, currentThread())) return false;
    orderAfter(use.stream, currentStream(use.stream.device()));
    return true;
  });
}

}  // namespace bide
