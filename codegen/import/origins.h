// Which recorded ops a primitive or a kernel came from. The passes carry that along in locations.
#pragma once

#include <map>

#include "ir/dialect.h"

namespace bide {

/// Names of recorded ops, by node.
using Origins = std::map<int64_t, llvm::StringRef>;

/// Makes each recorded op the origin of all that will be made from it.
void markOrigins(mlir::ModuleOp trace);
Origins originsAt(mlir::Location location);
/// For a kernel, the ops that it computes or stores.
Origins originsOf(mlir::Operation* op);

}  // namespace bide
