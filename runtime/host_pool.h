// Reuses large host blocks, which malloc would hand back to the system and fault in again at every step.
#pragma once

namespace bide {

/// Makes the pool PyTorch's CPU allocator, unless the program has installed its own, or puts the default back.
void useHostPool(bool on);

}  // namespace bide
