// Computes the values of a kernel's body at given positions. Which thread gets which position is up to the emitter.
#pragma once

#include "codegen/emitters/kernel_analysis.h"
#include "codegen/emitters/memory_access.h"

namespace bide {

struct RowPosition {
  Expr row;
  /// False in threads that only keep others company at barriers; their row is valid all the same. Null is true.
  mlir::Value active;
  llvm::DenseMap<mlir::Value, mlir::Value> values{};
};

/// A run of lanes in a row.
struct Position {
  RowPosition* row;
  Expr column;
  /// The lanes that are inside the row. Null is all.
  mlir::Value inside;
  /// False where this run repeats another thread's, and must have no effect. Null is true.
  mlir::Value active;
  llvm::DenseMap<mlir::Value, mlir::Value> values{};
};

class ElementEmitter {
 public:
  /// Reads the kernel's arguments from `words`, and computes what is the same at every position.
  ElementEmitter(const KernelAnalysis& analysis, VectorBuilder& lanes, bool gpu, mlir::Value words);

  /// A value of the body. It is built here unless the position has it, so a position must not outlive its block.
  mlir::Value at(Position& position, mlir::Value value);
  /// Computes the values that are the same all along a row and known before pass `stage`, so that loops can use them.
  void prepareRow(RowPosition& row, size_t stage);
  /// Asks a GPU to bring the first lane of a load into its L2 cache.
  void prefetch(Position& position, LoadOp load);
  /// The lanes that count.
  mlir::Value maskOf(const Position& position);
  /// What a position adds to a reduction: the identity in the lanes that do not count.
  mlir::Value contribution(Position& position, ReduceKind kind, mlir::Value value);
  mlir::Value identity(ReduceKind kind, mlir::Type type);
  /// Runs the stores for each element, after the loads of all these positions.
  void store(llvm::MutableArrayRef<Position> positions);
  void storeRow(RowPosition& row, mlir::Value active);
  /// The partial result of a column reduction in `chunk`.
  Access partial(ColumnReduceOp reduce, const Expr& chunk, const Expr& column, mlir::Value mask);
  mlir::Value addressOf(mlir::Value buffer) const { return invariants_.at(buffer); }
  MemoryAccess& memory() { return memory_; }

 private:
  mlir::Value compute(Position& position, mlir::Operation* op);
  Exprs exprsAt(Position& position, mlir::Operation* op);
  mlir::Value guardOf(Position& position, mlir::Operation* op, mlir::Value mask);
  mlir::Value checkIndex(Position& position, CheckIndexOp op);
  mlir::Value hasGoodIndices(Position& position);

  const KernelAnalysis& analysis_;
  VectorBuilder& lanes_;
  mlir::ImplicitLocOpBuilder& builder_;
  MemoryAccess memory_;
  llvm::DenseMap<mlir::Value, mlir::Value> invariants_;
  mlir::Value errorFlags_;
};

mlir::Value wordAddress(mlir::ImplicitLocOpBuilder& builder, mlir::Value words, size_t number);
/// Reads a kernel's symbols from its words.
void defineSymbols(const KernelAnalysis& analysis, VectorBuilder& lanes, mlir::Value words);

/// Word `stream[2]` of draw `stream[1]` in subsequence `stream[0]`, in each lane.
mlir::Value emitPhilox(VectorBuilder& lanes, mlir::Value seed, mlir::Value offset, ExprRange stream);

}  // namespace bide
