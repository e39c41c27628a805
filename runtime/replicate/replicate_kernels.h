// What the host and the GPU kernels of `replicate` agree on.
#pragma once

#include <cstdint>

namespace bide::replicate {

constexpr int kWarpSize = 32;
constexpr int kWarpsPerBlock = 4;
constexpr int kVectorBytes = 16;
/// A warp moves this much of a row at a time.
constexpr int kPieceBytes = 2048;
/// Rows, columns and bins are counted in 32 bits.
constexpr int64_t kMaxSize = int64_t{1} << 30;

/// Each row is cut into runs, one for each warp. They are of equal length, so a long bin is shared among warps.
struct Arguments {
  /// [rows, binCount] and [rows, columns].
  void* narrow;
  void* wide;
  const int32_t* bins;
  /// For the sums. Each run has three words, which start as zero: a count and two partial sums.
  uint32_t* scratch;
  int rows;
  int binCount;
  int columns;
  int runLength;
  int runsPerRow;
};

}  // namespace bide::replicate
