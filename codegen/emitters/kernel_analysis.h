// What the emitters need to know about the body of a kernel.
#pragma once

#include "ir/dialect.h"

namespace bide {

/// On a kernel: the inputs whose memory one of the outputs takes over.
inline constexpr llvm::StringLiteral kOverwrittenAttr = "bide.overwritten";

class KernelAnalysis {
 public:
  explicit KernelAnalysis(KernelOp op);

  bool variesByRow(mlir::Value value) const { return facts_.lookup(value).byRow; }
  bool variesByColumn(mlir::Value value) const { return facts_.lookup(value).byColumn; }
  /// The number of passes over a row that must finish before a value is known.
  size_t stageOf(mlir::Value value) const { return facts_.lookup(value).stage; }
  /// Whether this pass finds only the maximum of some x, and the next only the sum of exp(x - maximum).
  bool isSoftmaxAt(size_t stage) const;
  bool isOverwritten(mlir::Value buffer) const;
  /// How far an access moves for one step along `dim`, as an estimate.
  static int64_t stepOf(mlir::Operation* access, int dim);
  /// The kernel's words are its block arguments, then these symbols, then the error flags if it has checks.
  size_t wordCount() const { return kernel.getBody()->getNumArguments() + symbols.size() + (hasChecks ? 1 : 0); }

  mutable KernelOp kernel;
  Expr rows;
  Expr columns;
  int64_t chunk;
  /// The row reductions of each pass.
  llvm::SmallVector<llvm::SmallVector<RowReduceOp>> stages;
  llvm::SmallVector<ColumnReduceOp> columnReductions;
  llvm::SmallVector<ContractOp> contractions;
  llvm::SmallVector<ProjectOp> projections;
  llvm::SmallVector<StoreOp> stores;
  llvm::SmallVector<StoreOp> rowStores;
  /// The loads and stores that move with the column.
  llvm::SmallVector<mlir::Operation*> accesses;
  llvm::SmallVector<int> symbols;
  bool hasChecks = false;
  bool hasIndirectStores = false;
  /// Whether all index arithmetic fits in 32 bits.
  bool narrowIndices = true;

 private:
  struct Facts {
    bool byRow = false;
    bool byColumn = false;
    size_t stage = 0;
  };
  void visit(mlir::Operation* op);
  void addSymbols(ExprRange exprs);

  llvm::DenseMap<mlir::Value, Facts> facts_;
};

/// The buffer of a load or a store.
mlir::TypedValue<BufferType> bufferOf(mlir::Operation* access);

}  // namespace bide
