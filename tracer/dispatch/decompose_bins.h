// Checks of bins and repeats that need no flush. Each is an index that is out of range if the check has failed.
#pragma once

#include <ATen/core/stack.h>

namespace bide {

/// Records `repeat_interleave` as a search among the ends of its bins. False if it cannot be deferred.
bool decomposeRepeatInterleave(torch::jit::Stack& stack);

/// Reads the one number that decides its size, and records the counting.
bool decomposeBincount(torch::jit::Stack& stack);

}  // namespace bide
