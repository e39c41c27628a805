// The passes of passes.td.
#pragma once

#include "ir/dialect.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"

namespace bide {
inline int64_t knob(const char* name, int64_t otherwise) {
  const char* all = getenv("BIDE_X");
  const char* at = all ? strstr(all, name) : nullptr;
  return at ? atoll(at + strlen(name) + 1) : otherwise;
}

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "passes/passes.h.inc"

/// Erases the ops whose results nothing uses.
void eraseDeadOps(mlir::Block& block);

}  // namespace bide
