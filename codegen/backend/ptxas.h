// From PTX to a GPU's own code. The driver would do that too, but for one kernel at a time. nvJitLink is no
// alternative: it makes relocatable code, which takes up to twice the registers.
#pragma once

#include <string>

#include "codegen/interface.h"

namespace bide {

/// A cubin, or nothing if the target's ptxas is missing or fails. Threads may call this at the same time.
std::string assemble(const std::string& ptx, const compiler::Target& target);

/// What the target's ptxas says of its version, or nothing if it has none.
std::string assemblerVersion(const compiler::Target& target);

}  // namespace bide
