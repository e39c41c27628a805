#include "tracer/record/backward_history.h"

#include <algorithm>

namespace bide {
namespace {

/// 8 MB. Past it, all histories are dropped.
constexpr size_t kMaxStoredWords = 1'000'000;
/// A loop whose saved numbers keep changing gets a few attempts, and then two in each period: one to capture, and one
/// to replay.
constexpr int64_t kFreeAttempts = 6;
constexpr int64_t kRetryPeriod = 64;
constexpr int64_t kAttemptsPerPeriod = 2;
/// One change may be a second kind of step, which gets a region of its own.
constexpr int kChangesForApart = 2;
/// If more than one task in so many has changed, and more than so many, the whole pass is another.
constexpr size_t kFewTasks = 4;

}  // namespace

bool BackwardHistory::notePass() {
  if (++hitCount == 1) return false;
  if (std::exchange(balance, 0) > 0) attempts = 0;
  ++attempts;
  return attempts % kRetryPeriod < (attempts < kRetryPeriod ? kFreeAttempts : kAttemptsPerPeriod);
}

void BackwardHistory::noteMiss(size_t begin, std::span<const size_t> hashes) {
  std::span<Task> segment = std::span(tasks).subspan(begin, hashes.size());
  std::vector<Task*> changed;
  for (size_t i = 0; i < hashes.size(); ++i) {
    if (size_t before = std::exchange(segment[i].hash, hashes[i]); before != 0 && before != hashes[i])
      changed.push_back(&segment[i]);
  }
  if (changed.size() > std::max(kFewTasks, segment.size() / kFewTasks)) return;
  for (Task* task : changed) task->isApart = ++task->changes >= kChangesForApart;
  if (std::ranges::none_of(changed, &Task::isApart)) return;
  // Tensors are numbered from the start of a segment.
  for (Task& task : segment) task.hash = 0;
  attempts = 0;
}

void BackwardHistory::noteInterruption(size_t task) {
  tasks[task].isApart = true;
  for (Task& later : std::span(tasks).subspan(task + 1)) {
    if (std::exchange(later.hash, 0) == 0) break;
  }
  attempts = 0;
}

std::shared_ptr<BackwardHistory> BackwardHistories::find(std::vector<int64_t> structure, size_t tasks) {
  if (storedWords_ > kMaxStoredWords) clear();
  auto [entry, isNew] = histories_.try_emplace(std::move(structure));
  if (isNew) {
    storedWords_ += entry->first.capacity();
    lowestRegion_ -= static_cast<int64_t>(tasks);
    entry->second = std::make_shared<BackwardHistory>(lowestRegion_, std::vector<BackwardHistory::Task>(tasks));
  }
  return entry->second;
}

void BackwardHistories::clear() {
  histories_.clear();
  storedWords_ = 0;
}

}  // namespace bide
