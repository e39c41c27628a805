// Where a program's temporaries and its calls' workspaces lie in the arena.
#pragma once

#include "runtime/replay/placed_call.h"

namespace bide {

/// What runs that allocate as they go have shown of a program.
struct Survey {
  static constexpr int64_t kVaries = -1;

  /// For each slot.
  std::vector<int64_t> slotBytes;
  /// For each step.
  std::vector<std::vector<CallAllocation>> allocations;
};

/// Visits the slots that get their memory at a step.
void forEachNewSlot(const compiler::Plan::Step& step, c10::function_ref<void(int)> visit);

struct MemoryPlan {
  struct Place {
    int64_t offset = 0;
    /// Holds only while the slot has this size.
    int64_t bytes = Survey::kVaries;
    /// The slot is a small result that the user may keep, and so has memory of its own, whose address may change. In a
    /// graph the call writes to this place, and a copy, which can be updated, takes it from there.
    bool isStaging = false;
  };

  MemoryPlan(const compiler::Plan& plan, Survey survey);

  bool holds(int slot) const { return slots[slot].bytes != Survey::kVaries && !slots[slot].isStaging; }

  std::vector<Place> slots;
  /// For each slot, in the arena or not.
  std::vector<int64_t> surveyedBytes;
  /// For each step.
  std::vector<std::vector<CallAllocation>> allocations;
  std::vector<int64_t> workspaces;
  int64_t bytes = 0;

 private:
  /// Lays out the temporaries that live for at most so many steps.
  void place(const compiler::Plan& plan, size_t longestLife);
};

}  // namespace bide
