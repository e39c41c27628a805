// Where a run waits for its index checks, so that no input is updated after a bad index.
//
// Waiting for every check would keep the host from running ahead, so two kinds are not awaited. Those of a backward
// pass repeat the forward pass's. A kernel that only updates inputs, such as a cache's, skips its own bad indices.
#pragma once

#include <span>
#include <vector>

#include "codegen/interface.h"

namespace bide {

struct CheckSchedule {
  struct Step {
    bool writesInput = false;
    /// The checks that have been launched are awaited before it.
    bool awaits = false;
    /// It has the last check that is awaited, by a step or after the run.
    bool isAwaited = false;
  };

  /// `backwardNodes` are the first node of a backward pass and those that check, in rising order.
  CheckSchedule(const compiler::Trace& trace, const compiler::Plan& plan, std::span<const int> backwardNodes);

  std::vector<Step> steps;
  /// For each of the plan's checks.
  std::vector<bool> isAwaited;
};

}  // namespace bide
