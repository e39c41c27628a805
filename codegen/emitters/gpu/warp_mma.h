// Tensor cores as one warp drives them, from sm_80 on: copies to shared memory, fragments and `mma.sync`.
//
// The unit is a block of 16 rows and 32 bytes of terms. In each of its quarters, thread 4g + t of the warp holds four
// bytes: the t-th four of row g.
#pragma once

#include "codegen/emitters/gpu/gpu_function.h"

namespace bide {

inline constexpr int64_t kMmaSide = 16;
inline constexpr int64_t kMmaTermBytes = 32;
inline constexpr int64_t kCopyBytes = 16;

struct SharedMatrix {
  Expr start;
  int64_t rows;
  int64_t rowBytes;

  /// The padding puts eight rows in a row on different banks.
  int64_t pitch() const { return rowBytes + kCopyBytes; }
  int64_t bytes() const { return rows * pitch(); }
  SharedMatrix movedBy(const Expr& distance) const { return {start + distance, rows, rowBytes}; }
};

/// A batch of matrices in global memory, whose rows are contiguous and aligned.
struct GlobalMatrices {
  mlir::Value base;
  ViewType layout;

  bool operator==(const GlobalMatrices&) const = default;
};

class WarpMma {
 public:
  /// Quarter i + 2j has the i-th half of the rows and the j-th half of the terms.
  using Fragment = std::array<mlir::Value, 4>;
  /// Which operand of `multiply` a block will be. The two need their quarters in registers of different order.
  enum class Side : uint8_t { Left, Right };
  /// Of a product of 16 by 16, sum 4h + 2i + e is at row 8i + g and column 8h + 2t + e.
  static constexpr int64_t kSums = 8;

  WarpMma(GpuFunction& function, int64_t threads, mlir::Type dtype);

  /// Where row `place` of a matrix must come from, for each thread's sums to be four neighbours in a row of the
  /// product.
  Expr interleave(const Expr& place) const;
  /// The whole block copies the part that starts at `corner`, with zeros for what lies outside.
  void copyAsync(const SharedMatrix& to, const GlobalMatrices& from, ExprRange corner, bool interleaved = false);
  void commitCopies();
  /// Waits until all threads have all but their last `pending` groups of copies.
  void awaitCopies(int pending);

  /// The block at `row` and `term`. A matrix that is `transposed` has a row for each term.
  Fragment load(const SharedMatrix& matrix, const Expr& row, const Expr& term, bool transposed, Side side);
  Fragment transpose(const Fragment& block);
  /// Adds a times the transpose of b.
  void multiply(const Fragment& a, const Fragment& b, llvm::MutableArrayRef<mlir::Value> sums);
  VectorBuilder::Carried zeros(int64_t count);
  /// Stores two sums as neighbouring elements.
  void storePair(mlir::Value address, mlir::Value first, mlir::Value second);

  Expr warp;
  /// The g and the t of this thread.
  Expr quad;
  Expr inQuad;

 private:
  GpuFunction& function_;
  VectorBuilder& lanes_;
  mlir::ImplicitLocOpBuilder& builder_;
  int64_t threads_;
  mlir::Type dtype_;
  int64_t size_;
};

}  // namespace bide
