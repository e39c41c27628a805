// The emitters: each decides which thread computes which element, and adds a function to a module.
#pragma once

#include "codegen/emitters/kernel_analysis.h"
#include "codegen/interface.h"

namespace bide {

/// These read the name and the batch from `kernel`, and fill in its launch shape.
void emitForGpu(const KernelAnalysis& analysis, const compiler::Target& target, mlir::ModuleOp module,
                compiler::Kernel& kernel);
/// Makes one grid of independent kernels, for which `threadsIfJoinable` is the same and not 0.
void emitSideBySide(llvm::ArrayRef<KernelAnalysis> members, const compiler::Target& target, mlir::ModuleOp module,
                    compiler::Kernel& kernel);
int64_t threadsIfJoinable(const KernelAnalysis& analysis, const compiler::Target& target);
void emitForCpu(const KernelAnalysis& analysis, int64_t vectorBytes, mlir::ModuleOp module, compiler::Kernel& kernel);

}  // namespace bide
