// Views of another dtype than their buffer's, as views of the buffer's own and ops on bits.
#pragma once

#include "ir/dialect.h"

namespace bide::decompose {

/// These replace the op if its layout, which is not complex, has other elements than its buffer.
mlir::LogicalResult reinterpret(ExtractOp read);
mlir::LogicalResult reinterpret(InsertOp write);

}  // namespace bide::decompose
