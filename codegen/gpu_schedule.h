// How a kernel's rows and columns are dealt out to the threads of a GPU.
//
// A thread handles `lanes` neighbouring columns at a time: a group. A block is `rowsPerBlock` x `threadsPerRow`.
#pragma once

#include "codegen/interface.h"
#include "codegen/kernel_analysis.h"

namespace bide {

inline constexpr int64_t kWarpSize = 32;

struct GpuSchedule {
  GpuSchedule(const KernelAnalysis& analysis, const compiler::Target& target);

  int64_t threads() const { return threadsPerRow * rowsPerBlock; }

  int64_t lanes = 1;
  /// Rows start at any address, so each row's groups begin early enough to be aligned in memory.
  bool shifted = false;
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
  /// The blocks side by side in a chunk of a column reduction.
  Expr columnTiles = 1;
  Expr blocks;

 private:
  void chooseLanes(const KernelAnalysis& analysis);
  void scheduleLoop(const KernelAnalysis& analysis, const compiler::Target& target);
  void scheduleRows(const KernelAnalysis& analysis, const compiler::Target& target);
  void scheduleColumns(const KernelAnalysis& analysis);
};

}  // namespace bide
