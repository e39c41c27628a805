// Calls of matmuls, as the passes that generate them see them.
#pragma once

#include "ir/dialect.h"

namespace bide {

/// A batch of matrices in memory. Its layout is constant.
struct Matrices {
  mlir::Value flat;
  ViewType layout;

  Matrices transposed() const { return {flat, layout.transposed()}; }
  /// Whether its rows are contiguous, and start and end on 16 bytes.
  bool hasAlignedRows() const;
  /// Whether its elements are all of `flat`, row after row.
  bool isDense() const;
};

struct Product {
  /// Nothing unless the call is a `product` of constant layouts, whose result is dense and whose bias is a row.
  static std::optional<Product> of(mlir::Operation* op);

  int64_t batch() const { return lhs.layout.size(0); }
  int64_t rows() const { return lhs.layout.size(1); }
  int64_t terms() const { return lhs.layout.size(2); }
  int64_t columns() const { return rhs.layout.size(2); }
  mlir::Type dtype() const { return lhs.layout.getDtype(); }
  /// Of a kernel that has a position for each element of the result.
  Exprs space() const { return {batch() * rows(), columns()}; }
  /// Whether a load in such a kernel reads the element of its own position.
  bool isReadInPlace(LoadOp load) const;

  CallOp call;
  Matrices lhs;
  Matrices rhs;
  mlir::Value result;
  mlir::Value bias;
  int64_t biasOffset = 0;
};

}  // namespace bide
