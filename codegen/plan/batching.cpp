#include "codegen/plan/batching.h"

#include "codegen/emitters/emit.h"
#include "llvm/ADT/StringMap.h"

namespace bide {
namespace {

using compiler::Plan;

/// The 4 KB of parameters that every CUDA device takes.
constexpr size_t kMaxWords = 512;

constexpr size_t kMaxSideBySide = 4;
/// A launch is a small part of the time of a larger kernel.
constexpr int64_t kMaxJoinedPositions = 8 << 20;

void absorb(DraftStep& first, DraftStep& second) {
  llvm::append_range(std::get<Plan::Launch>(first.action).words, std::get<Plan::Launch>(second.action).words);
  llvm::append_range(first.reads, second.reads);
  llvm::append_range(first.writes, second.writes);
  llvm::append_range(first.ops, second.ops);
}

/// The threads of its blocks, or 0 if it stays alone.
int64_t joinableThreads(const DraftStep& step, const compiler::Target& target) {
  if (step.kernels.empty() || step.capacity != 1) return 0;
  KernelAnalysis analysis(step.kernels[0]);
  // The host may have to wait for a check before it launches an update.
  if (analysis.hasChecks || (analysis.rows * analysis.columns).estimate() > kMaxJoinedPositions) return 0;
  return threadsIfJoinable(analysis, target);
}

void joinSmallLaunches(std::vector<DraftStep>& level, const compiler::Target& target, std::vector<DraftStep>& result) {
  llvm::SmallDenseMap<int64_t, size_t> open;
  for (DraftStep& step : level) {
    int64_t threads = level.size() > 1 ? joinableThreads(step, target) : 0;
    auto first = open.find(threads);
    if (threads == 0 || first == open.end() || result[first->second].kernels.size() == kMaxSideBySide) {
      open[threads] = result.size();
      result.push_back(std::move(step));
    } else {
      absorb(result[first->second], step);
      result[first->second].kernels.push_back(step.kernels[0]);
    }
  }
}

}  // namespace

std::vector<DraftStep> batchLaunches(std::vector<DraftStep> steps, const compiler::Target& target) {
  // A step's level is the earliest that its dependences allow since the last call. Equal levels are independent.
  std::vector<std::vector<DraftStep>> levels;
  std::vector<llvm::StringMap<size_t>> open;
  llvm::DenseMap<int, size_t> afterWrite;
  llvm::DenseMap<int, size_t> afterUse;
  size_t floor = 0;
  for (DraftStep& step : steps) {
    auto* launch = std::get_if<Plan::Launch>(&step.action);
    bool staysInPlace = std::holds_alternative<Plan::Call>(step.action) || llvm::any_of(step.kernels, hasContraction);
    size_t level = staysInPlace ? levels.size() : floor;
    for (int slot : step.reads) level = std::max(level, afterWrite.lookup(slot));
    for (int slot : step.writes) level = std::max(level, afterUse.lookup(slot));
    for (int slot : step.reads) afterUse[slot] = std::max(afterUse.lookup(slot), level + 1);
    for (int slot : step.writes) afterUse[slot] = afterWrite[slot] = level + 1;
    if (staysInPlace) floor = level + 1;
    levels.resize(std::max(levels.size(), level + 1));
    open.resize(levels.size());

    auto twin = launch != nullptr ? open[level].find(step.name) : open[level].end();
    if (twin != open[level].end()) {
      DraftStep& first = levels[level][twin->second];
      auto& batch = std::get<Plan::Launch>(first.action);
      auto room = static_cast<int>(kMaxWords / launch->words.size());
      if (batch.count < room) {
        absorb(first, step);
        first.capacity = std::min(room, static_cast<int>(llvm::PowerOf2Ceil(std::max(++batch.count, 16))));
        continue;
      }
    }
    if (launch != nullptr) open[level][step.name] = levels[level].size();
    levels[level].push_back(std::move(step));
  }
  std::vector<DraftStep> result;
  for (std::vector<DraftStep>& level : levels) joinSmallLaunches(level, target, result);
  return result;
}

}  // namespace bide
