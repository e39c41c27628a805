// What the threads of a block do together: barriers, and reductions through shuffles and shared memory.
#pragma once

#include "codegen/emitters/gpu/gpu_schedule.h"
#include "codegen/emitters/memory_access.h"
#include "codegen/emitters/vector_builder.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace bide {

class GpuBlock {
 public:
  GpuBlock(const GpuSchedule& schedule, VectorBuilder& lanes, Expr block, Expr thread, mlir::ModuleOp module,
           llvm::StringRef kernelName);

  void barrier();
  /// Combines one number from each thread of a row, for each of `kinds`. Every thread gets the results.
  /// `again` says that an earlier row may still be reading the shared memory.
  VectorBuilder::Carried reduceRow(llvm::ArrayRef<ReduceKind> kinds, mlir::ValueRange values, bool again);
  /// Combines the lanes of the threads that share a column. The threads of the block's first row get the result.
  mlir::Value reduceColumn(ReduceKind kind, mlir::Value value);

  Expr block;
  Expr thread;
  Expr rowInBlock;
  Expr threadInRow;

 private:
  mlir::LLVM::GlobalOp declareShared(int64_t bytes);
  mlir::Value sharedMemory(int64_t bytes);
  /// Combines the results of a row's warps, each of them through an array of shared memory.
  void combineWarps(llvm::ArrayRef<ReduceKind> kinds, llvm::MutableArrayRef<mlir::Value> results,
                    llvm::function_ref<mlir::Value(mlir::Type)> arrayFor);

  const GpuSchedule& schedule_;
  VectorBuilder& lanes_;
  mlir::ImplicitLocOpBuilder& builder_;
  MemoryAccess memory_;
  mlir::ModuleOp module_;
  std::string kernelName_;
  int sharedArrays_ = 0;
  /// Of the arrays that serve one row reduction each. Past a limit, the others take turns in `rowScratch_`.
  int64_t ownArrayBytes_ = 0;
  mlir::LLVM::GlobalOp rowScratch_;
  mlir::Value columnScratch_;
};

}  // namespace bide
