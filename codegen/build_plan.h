#pragma once

#include "codegen/interface.h"
#include "ir/dialect.h"

namespace bide {

/// Turns the fused form of `trace` into steps on slots of memory, and compiles its kernels.
compiler::Plan buildPlan(mlir::func::FuncOp function, const compiler::Trace& trace, const compiler::Target& target);

}  // namespace bide
