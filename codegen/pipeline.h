// The order of the passes.
#pragma once

#include "codegen/interface.h"
#include "mlir/Pass/PassManager.h"

namespace bide {

/// From a trace to primitives on values. `passes` runs on functions.
void addFunctionalPasses(mlir::OpPassManager& passes, const compiler::Target& target);
/// From there to kernels and calls on planned memory. With `explain`, each refused fusion is a remark.
void addFusionPasses(mlir::OpPassManager& passes, const compiler::Target& target, bool explain = false);
/// A module with a function for each distinct kernel in `graphs`.
mlir::OwningOpRef<mlir::ModuleOp> emitAllKernels(mlir::ModuleOp graphs, const compiler::Target& target);

}  // namespace bide
