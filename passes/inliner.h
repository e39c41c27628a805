// Computes single elements of tensors inside a kernel, by inlining their recipes down to loads.
#pragma once

#include <map>

#include "passes/kernel_body.h"

namespace bide {

class Inliner {
 public:
  /// Gives the pack that a recipe is to be read from, or null to have it inlined.
  using FindPack = std::function<PackOp(mlir::Value)>;

  explicit Inliner(KernelBody& body, FindPack findPack = {})
      : body_(body), builder_(body.builder()), ranges_(body.space()), findPack_(std::move(findPack)) {}

  const Ranges& ranges() const { return ranges_; }
  /// The position along an axis of the kernel's space.
  Expr axis(int dim) const { return body_.space()[dim] == 1 ? 0 : Expr::dim(dim); }
  /// tensor[index]. Where `mask` is false the index may be out of range, and the result is meaningless.
  mlir::Value element(mlir::Value tensor, const Exprs& index, mlir::Value mask = {});
  /// `index`, followed by a new dimension for the element of each of `indices`.
  Exprs extend(Exprs index, mlir::ValueRange indices, mlir::Value mask = {});
  /// Renumbers the indirect dimensions that `exprs` use, and returns the values that they stand for.
  llvm::SmallVector<mlir::Value> bind(Exprs& exprs) const;

 private:
  struct Key {
    void* tensor;
    void* mask;
    Exprs index;
    bool operator<(const Key& other) const;
  };

  mlir::Value number(mlir::Value outer);
  mlir::Value compute(mlir::Value tensor, const Exprs& index, mlir::Value mask);
  mlir::Value computeReindex(ReindexOp reindex, const Exprs& index, mlir::Value mask);
  mlir::Value both(mlir::Value a, mlir::Value b);
  mlir::Value computeOverlay(OverlayOp overlay, const Exprs& index, mlir::Value mask);

  KernelBody& body_;
  mlir::ImplicitLocOpBuilder& builder_;
  Ranges ranges_;
  FindPack findPack_;
  llvm::SmallVector<mlir::Value> indirect_;
  std::map<Key, mlir::Value> elements_;
  llvm::DenseMap<mlir::Value, mlir::Value> numbers_;
};

}  // namespace bide
