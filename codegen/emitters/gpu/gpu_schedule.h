// How a kernel's rows and columns are dealt out to the threads of a GPU.
//
// A thread handles `lanes` neighbouring columns at a time: a group. A block is `rowsPerBlock` x `threadsPerRow`.
#pragma once

#include "codegen/emitters/gpu/gpu_function.h"

namespace bide {

struct GpuSchedule {
  GpuSchedule(const KernelAnalysis& analysis, const compiler::Target& target);

  int64_t threads() const { return threadsPerRow * rowsPerBlock; }

  int64_t lanes = 1;
  /// Where row d0 starts in the heaviest access, if that can be any address. Each row's groups then begin early
  /// enough to be aligned in memory.
  std::optional<Expr> unalignedStart;
  /// In a loop with a transposed operand: how many neighbouring threads go down a column.
  int64_t transposedRun = 0;
  /// The groups in a row.
  Expr groups;
  int64_t threadsPerRow = 1;
  int64_t rowsPerBlock = 1;
  /// Neighbouring threads take neighbouring rows, because those are what is adjacent in memory.
  bool rowsAdjacent = false;
  /// The groups of a row that a thread holds in registers through all passes; 0 if it loops over them in each.
  int64_t heldGroups = 0;
  /// The independent groups that a thread works on at once, to keep loads in flight.
  int64_t unroll = 1;
  /// The blocks side by side in a chunk of a column reduction, or in a band of a transposing loop.
  Expr columnTiles = 1;
  Expr blocks;
  /// The blocks that must fit on a processor at once, where ptxas would take all its registers for one; otherwise 0.
  int residentBlocks = 0;
  /// The loads that a block makes for its next rows before it waits at the barriers of these.
  llvm::SmallVector<mlir::Value> earlyLoads;

 private:
  void chooseLanes(const KernelAnalysis& analysis, const compiler::Target& target);
  void fitWindow(const KernelAnalysis& analysis);
  void scheduleLoop(const KernelAnalysis& analysis, const compiler::Target& target);
  void scheduleTiles(const KernelAnalysis& analysis);
  void scheduleRows(const KernelAnalysis& analysis, const compiler::Target& target);
  void chooseEarlyLoads(const KernelAnalysis& analysis);
  void scheduleColumns(const KernelAnalysis& analysis);
};

}  // namespace bide
