#include "tracer/record/backward_history.h"

namespace bide {
namespace {

/// 8 MB. Past it, all histories are dropped.
constexpr size_t kMaxStoredWords = 1'000'000;
/// A loop whose saved numbers keep changing gets a few attempts, and then two in each period: one to capture, and one
/// to replay.
constexpr int64_t kFreeAttempts = 6;
constexpr int64_t kRetryPeriod = 64;
constexpr int64_t kAttemptsPerPeriod = 2;

}  // namespace

bool BackwardHistory::notePass() {
  if (++hitCount == 1) return false;
  ++attempts;
  return attempts % kRetryPeriod < (attempts < kRetryPeriod ? kFreeAttempts : kAttemptsPerPeriod);
}

std::shared_ptr<BackwardHistory> BackwardHistories::find(std::vector<int64_t> structure, size_t tasks) {
  if (storedWords_ > kMaxStoredWords) clear();
  auto [entry, isNew] = histories_.try_emplace(std::move(structure));
  if (isNew) {
    storedWords_ += entry->first.capacity();
    lowestRegion_ -= static_cast<int64_t>(tasks);
    entry->second = std::make_shared<BackwardHistory>(lowestRegion_);
  }
  return entry->second;
}

void BackwardHistories::clear() {
  histories_.clear();
  storedWords_ = 0;
}

}  // namespace bide
