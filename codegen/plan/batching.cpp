#include "codegen/plan/batching.h"

#include "llvm/ADT/StringMap.h"

namespace bide {
namespace {

using compiler::Plan;

/// The 4 KB of parameters that every CUDA device takes.
constexpr size_t kMaxWords = 512;

}  // namespace

std::vector<DraftStep> batchLaunches(std::vector<DraftStep> steps) {
  // A step's level is the earliest that its dependences allow since the last call. Equal levels are independent.
  std::vector<std::vector<DraftStep>> levels;
  std::vector<llvm::StringMap<size_t>> open;
  llvm::DenseMap<int, size_t> afterWrite;
  llvm::DenseMap<int, size_t> afterUse;
  size_t floor = 0;
  for (DraftStep& step : steps) {
    auto* launch = std::get_if<Plan::Launch>(&step.action);
    size_t level = std::holds_alternative<Plan::Call>(step.action) ? levels.size() : floor;
    for (int slot : step.reads) level = std::max(level, afterWrite.lookup(slot));
    for (int slot : step.writes) level = std::max(level, afterUse.lookup(slot));
    for (int slot : step.reads) afterUse[slot] = std::max(afterUse.lookup(slot), level + 1);
    for (int slot : step.writes) afterUse[slot] = afterWrite[slot] = level + 1;
    if (std::holds_alternative<Plan::Call>(step.action)) floor = level + 1;
    levels.resize(std::max(levels.size(), level + 1));
    open.resize(levels.size());

    auto twin = launch != nullptr ? open[level].find(step.name) : open[level].end();
    if (twin != open[level].end()) {
      DraftStep& first = levels[level][twin->second];
      auto& batch = std::get<Plan::Launch>(first.action);
      auto room = static_cast<int>(kMaxWords / launch->words.size());
      if (batch.count < room) {
        llvm::append_range(batch.words, launch->words);
        llvm::append_range(first.reads, step.reads);
        llvm::append_range(first.writes, step.writes);
        llvm::append_range(first.ops, step.ops);
        first.capacity = std::min(room, static_cast<int>(llvm::PowerOf2Ceil(std::max(++batch.count, 16))));
        continue;
      }
    }
    if (launch != nullptr) open[level][step.name] = levels[level].size();
    levels[level].push_back(std::move(step));
  }
  std::vector<DraftStep> result;
  for (std::vector<DraftStep>& level : levels) std::ranges::move(level, std::back_inserter(result));
  return result;
}

}  // namespace bide
