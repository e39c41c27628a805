// A GPU rounds one float32 to 16 bits at a quarter of the rate at which it rounds a pair, and LLVM splits pairs up.
#pragma once

#include "llvm/IR/Module.h"

namespace bide {

/// Makes each such rounding an instruction for pairs. No bit of a result changes.
void roundInPairs(llvm::Module& module);

}  // namespace bide
