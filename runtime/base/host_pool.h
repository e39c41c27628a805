// Reuses large host blocks, which malloc would hand back to the system and fault in again at every step.
#pragma once

#include <cstdint>

namespace bide {

/// Makes the pool PyTorch's CPU allocator, unless the program has installed its own, or puts the default back.
void useHostPool(bool on);
/// Gives the cached blocks back to the system.
void emptyHostPool();

/// In bytes, of the blocks that are large enough to be pooled.
struct HostPoolStats {
  int64_t live;
  int64_t peak;
  int64_t cached;
};

HostPoolStats readHostPool();
void resetHostPoolPeak();

}  // namespace bide
