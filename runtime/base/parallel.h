// Work on the host, shared out over PyTorch's threads.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace bide {

using TaskRange = c10::function_ref<void(int64_t first, int64_t end)>;

/// A thread gets at least `grain` tasks. A grain of 0 keeps them all on this one.
void parallelFor(int64_t tasks, int64_t grain, TaskRange run);

}  // namespace bide
