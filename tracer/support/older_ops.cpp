#include "tracer/support/older_ops.h"

#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <atomic>

#include "runtime/base/mutex.h"
#include "tracer/support/frontend.h"

namespace bide {
namespace {

struct Threads {
  Mutex mutex;
  /// Those that have not been seen to move on.
  std::vector<ThreadPosition> positions ABSL_GUARDED_BY(mutex);
};

Threads& threads() {
  static auto* const kInstance = new Threads;
  return *kInstance;
}

/// Counts the times that deferring has started.
constinit std::atomic<int64_t> starts = 0;
constinit std::atomic<bool> isAnyBusy = false;
constinit thread_local int64_t movedOnSince = 0;

bool hasBusy(const std::vector<ThreadPosition>& positions) {
  return !std::ranges::all_of(positions, &ThreadPosition::isWaiting);
}

bool hasMovedOn() {
  int64_t start = starts;
  uint64_t instruction = frontend().currentInstruction();
  bool hasInterpreter = instruction != ThreadPosition::kNowhere;
  // One of autograd's workers moves on by its nodes, from the first that it is seen in.
  if (auto node = torch::autograd::get_current_node(); node && !hasInterpreter) instruction = node->sequence_nr();
  Threads& all = threads();
  MutexLock lock(all.mutex);
  auto own = std::ranges::find(all.positions, pthread_self(), &ThreadPosition::thread);
  if (own == all.positions.end() && !hasInterpreter)
    own = all.positions.insert(own, {pthread_self(), instruction, /*isWaiting=*/true});
  if (own != all.positions.end()) {
    if (own->instruction == instruction) return false;
    all.positions.erase(own);
    isAnyBusy = hasBusy(all.positions);
  }
  movedOnSince = start;
  return true;
}

}  // namespace

void noteOlderOps() {
  std::vector<ThreadPosition> positions = frontend().otherThreads();
  Threads& all = threads();
  MutexLock lock(all.mutex);
  isAnyBusy = hasBusy(positions);
  all.positions = std::move(positions);
  movedOnSince = ++starts;
}

bool mayBeInOlderOp() { return movedOnSince != starts && !hasMovedOn(); }

bool mayHaveOlderOps() { return isAnyBusy; }

}  // namespace bide
