// An eager kernel's call, with its results and workspaces at addresses that were chosen beforehand.
#pragma once

#include "runtime/base/placement.h"
#include "runtime/frame.h"

namespace bide {

/// A request that a call makes to the allocator.
struct CallAllocation {
  static constexpr int kWorkspace = -1;

  int64_t bytes;
  /// Which of the call's results it becomes.
  int result = kWorkspace;
};

/// Makes the call as usual, and lists what it allocates.
Memories surveyCall(const Frame& frame, const compiler::Plan::Call& call, const std::optional<gpu::Queue>& queue,
                    std::vector<CallAllocation>& allocations);

struct PlacedCall {
  /// `targets` has an address for each result, or null where the allocator is to choose. If `workspace` is null, the
  /// allocator serves the workspaces too.
  PlacedCall(std::span<const CallAllocation> allocations, std::span<void* const> targets, char* workspace);

  /// Returns the memory of the results that had no target. A kernel that allocates otherwise than it did in the survey
  /// has its results copied to their targets. If there is `held`, it gets what the allocator served, and the kernel
  /// freed.
  Memories run(const Frame& frame, const compiler::Plan::Call& call, const std::optional<gpu::Queue>& queue,
               std::vector<c10::DataPtr>* held = nullptr) const;

  c10::SmallVector<Placement::Place, 4> places;
  c10::SmallVector<void*, 4> targets;
};

int64_t workspaceBytes(std::span<const CallAllocation> allocations);

}  // namespace bide
