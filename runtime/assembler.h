// From PTX to a GPU's own code, with the nvJitLink that PyTorch has loaded. The driver would do that too, but for one
// kernel at a time.
#pragma once

#include <string>

namespace bide::gpu {

/// A cubin, or nothing if the library is missing or refuses. Threads may call this at the same time.
std::string assemble(const std::string& ptx, int architecture);

}  // namespace bide::gpu
