// The passes of passes.td.
#pragma once

#include "ir/dialect.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"

namespace bide {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "passes/passes.h.inc"

/// Erases the ops whose results nothing uses.
void eraseDeadOps(mlir::Block& block);

}  // namespace bide
