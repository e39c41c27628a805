// Fixed offsets for blocks of memory whose lifetimes are known.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace bide {

struct ArenaLayout {
  /// That of PyTorch's CUDA allocator. Libraries choose kernels by alignment, so less could change a result's bits.
  static constexpr int64_t kAlignment = 512;
  static constexpr int64_t align(int64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

  struct Block {
    int64_t bytes;
    /// The steps that use it, both included.
    size_t first;
    size_t last;
  };

  explicit ArenaLayout(std::span<const Block> blocks);

  std::vector<int64_t> offsets;
  int64_t bytes = 0;
};

}  // namespace bide
