// From what the emitters make down to the LLVM dialect.
#pragma once

#include "codegen/interface.h"
#include "ir/dialect.h"

namespace bide {

/// Adds the dialects of emitted code, with their translations to LLVM IR.
void registerKernelDialects(mlir::DialectRegistry& registry);
void loadKernelDialects(mlir::MLIRContext& context);

/// Replaces math functions by calls into CUDA's libdevice.
void lowerMathForGpu(mlir::ModuleOp module);
/// Replaces math functions by inline code, or by calls into the vector or scalar math library.
void lowerMathForCpu(mlir::ModuleOp module, int64_t vectorBytes);
/// Replaces atomic additions of vectors by sm_90's instruction for them or, if not `native`, by one for each lane.
void lowerVectorAtomics(mlir::ModuleOp module, bool native);
/// Replaces thread numbers, barriers, shuffles and what tensor cores do by calls into the simulator.
void simulateGpu(mlir::ModuleOp module);
mlir::LogicalResult convertToLlvm(mlir::ModuleOp module, bool forHost);

/// Calls a function, which is declared if the module lacks it.
mlir::Value callExternal(mlir::ImplicitLocOpBuilder& builder, mlir::ModuleOp module, llvm::StringRef name,
                         mlir::Type result, mlir::ValueRange arguments);

}  // namespace bide
