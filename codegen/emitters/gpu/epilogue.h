// What follows a matmul in its kernel. The threads that multiply round a tile into shared memory. Those of the epilogue
// read it in runs of eight columns, so that the rest of the body has the wide accesses of any other kernel.
#pragma once

#include "codegen/emitters/element_emitter.h"
#include "codegen/emitters/gpu/warp_mma.h"

namespace bide {

/// How a kernel's one contraction is cut into tiles.
struct Tiling {
  struct Tile {
    Expr batch;
    Expr band;
    Expr firstRow;
    Expr firstColumn;
  };

  explicit Tiling(const KernelAnalysis& analysis);
  int64_t count() const { return lhs.size(0) * bands * columnTiles; }
  /// Tiles with near numbers lie in a patch, and so share their factors in the L2 cache.
  Tile at(VectorBuilder& lanes, const Expr& number) const;

  ContractOp op;
  /// Both have a row for each row or column of the product, and a column for each term.
  ViewType lhs;
  ViewType rhs;
  mlir::Type dtype;
  int64_t size;
  int64_t rows;
  int64_t columns;
  int64_t bands;
  int64_t columnTiles;
};

inline constexpr int64_t kEpilogueLanes = 8;

/// A thread keeps to one run of columns, and goes down the tile with the others. The tile comes in parts, so that one
/// can be replaced while they are at the next.
struct EpilogueSchedule {
  EpilogueSchedule(const KernelAnalysis& analysis, const Tiling& tiling, int64_t mostThreads, int64_t parts);

  int64_t parts;
  int64_t rowsOfPart;
  int64_t threadsPerRow;
  int64_t rowsAtOnce;
  /// Whole warps.
  int64_t threads;
  /// The rows of a thread in a round, and the rounds of a part.
  int64_t unroll;
  int64_t rounds;
  /// The loads that a thread makes for the next round before it works on this one.
  llvm::SmallVector<mlir::Value> earlyLoads;
  int64_t sharedBytes;
};

class Epilogue {
 public:
  /// It has the shared memory from `start` on.
  Epilogue(const KernelAnalysis& analysis, const Tiling& tiling, const EpilogueSchedule& schedule,
           GpuFunction& function, WarpMma& mma, int64_t start);

  ElementEmitter& elements() { return elements_; }
  /// A warp shares out the bias of `count` columns. That is done before it multiplies, which hides the wait.
  VectorBuilder::Carried loadBias(const Expr& firstColumn, int64_t count);
  /// Rounds the sums of a warp's 16 rows, which lie side by side as WarpMma has them, into shared memory.
  void stage(const Expr& row, const Expr& column, mlir::ValueRange sums, mlir::ValueRange bias);
  /// Calls `enterPart` when it is done with the part before. `barrier` must stop the epilogue's threads alone.
  void run(const Tiling::Tile& tile, const Expr& thread, llvm::function_ref<void(const Expr& part)> enterPart,
           llvm::function_ref<void()> barrier);

 private:
  struct Walk {
    const Tiling::Tile& tile;
    Expr firstRow;
    Expr group;
    Position columns;
  };

  std::pair<RowPosition, Expr> rowAt(const Walk& walk, const Expr& round, int64_t step);
  VectorBuilder::Carried loadAhead(const Walk& walk, const Expr& round);
  VectorBuilder::Carried runRound(const Walk& walk, const Expr& round, VectorBuilder::Carried sums,
                                  mlir::ValueRange loaded);
  void prefetch(const Walk& walk, int64_t rounds);
  void reduceRow(Position& position);
  void storeColumnSums(const Walk& walk, mlir::ValueRange sums, llvm::function_ref<void()> barrier);

  const KernelAnalysis& analysis_;
  const Tiling& tiling_;
  const EpilogueSchedule& schedule_;
  GpuFunction& function_;
  WarpMma& mma_;
  VectorBuilder& lanes_;
  mlir::ImplicitLocOpBuilder& builder_;
  ElementEmitter elements_;
  int64_t start_;
};

}  // namespace bide
