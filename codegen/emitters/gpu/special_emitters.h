// The emitters of kernels that have contractions or bins. They take what emitForGpu takes.
#pragma once

#include "codegen/emitters/emit.h"

namespace bide {

/// One tiled contraction and its epilogue, with `mma.sync`.
void emitMatmul(const KernelAnalysis& analysis, const compiler::Target& target, mlir::ModuleOp module,
                compiler::Kernel& kernel);
/// The same with `wgmma` and TMA, for sm_90.
void emitWarpgroupMatmul(const KernelAnalysis& analysis, const compiler::Target& target, mlir::ModuleOp module,
                         compiler::Kernel& kernel);
/// Contractions of few terms, whose results stay in registers on their way to reductions and projections.
void emitAttention(const KernelAnalysis& analysis, const compiler::Target& target, mlir::ModuleOp module,
                   compiler::Kernel& kernel);
/// A scatter whose rows each add to bins of their own.
void emitBins(const KernelAnalysis& analysis, const compiler::Target& target, mlir::ModuleOp module,
              compiler::Kernel& kernel);

}  // namespace bide
