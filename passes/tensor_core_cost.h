// Microseconds on an H100, as fitted to tools/bench/matmul.py. Other GPUs differ mostly in scale, which no choice sees.
#pragma once

#include "passes/products.h"

namespace bide {

inline constexpr int64_t kTileRows = 128;

struct Gpu {
  int64_t processors;
  int architecture;
  bool hasWgmma;
};

/// What a body does at each position, besides its contractions and projections.
struct ElementWork {
  /// For a body whose threads take runs of `lanes` columns.
  static ElementWork of(mlir::Block& body, ExprRange space, int64_t lanes);

  double instructions = 0;
  /// Those that are not shared with other positions.
  double bytes = 0;
};

/// Whether the gain is more than the error of the model, and worth the time that such a kernel takes to compile.
bool isClearlyFaster(double generated, double apart);

double libraryTime(const Product& product, const Gpu& gpu);
/// Of an ordinary kernel.
double kernelTime(int64_t positions, const ElementWork& work, const Gpu& gpu);
double tiledTime(const Product& product, int64_t tileColumns, const ElementWork& epilogue, const Gpu& gpu);
/// Of a kernel that has contractions and no tile.
double sweepTime(KernelOp kernel, const Gpu& gpu);

}  // namespace bide
