// Loads and stores for all lanes at once, in the widest form that the address allows.
#pragma once

#include "codegen/emitters/vector_builder.h"

namespace bide {

/// Elements of `type` at `address` from `base`, in the lanes where `mask` holds. A null mask holds everywhere.
struct Access {
  mlir::Value base;
  mlir::Type type;
  Expr address;
  mlir::Value mask;
};

class MemoryAccess {
 public:
  MemoryAccess(VectorBuilder& lanes, bool gpu) : lanes_(lanes), builder_(lanes.builder()), gpu_(gpu) {}

  /// Masked lanes hold any value. `invariant` promises that nothing writes this memory during the kernel.
  mlir::Value load(const Access& access, bool invariant = false);
  void store(const Access& access, mlir::Value value);
  /// Adds to memory: atomically on a GPU, and lane after lane on a CPU.
  void accumulate(const Access& access, mlir::Value value, ReduceKind kind);

 private:
  mlir::Type storedType(mlir::Type type) const;
  mlir::Value toStored(mlir::Value value);
  mlir::Value fromStored(mlir::Value value, mlir::Type type);
  mlir::Value pointer(const Access& access, mlir::Value index);
  /// The number of elements that the first lane's address is known to be a multiple of.
  int64_t alignedElements(const Access& access) const;
  unsigned alignment(const Access& access) const;
  mlir::Value hostMask(mlir::Value mask);
  mlir::Value loadUnaligned(const Access& access, llvm::function_ref<mlir::Value(mlir::Type, mlir::Value)> loadAligned);
  mlir::Value loadShuffled(const Access& access);
  mlir::Value gather(const Access& access, mlir::Value indices);
  mlir::Value loadStored(const Access& access, bool invariant);
  void forEachLane(const Access& access, llvm::function_ref<void(mlir::Value pointer, int64_t lane)> body);

  VectorBuilder& lanes_;
  mlir::ImplicitLocOpBuilder& builder_;
  bool gpu_;
};

}  // namespace bide
