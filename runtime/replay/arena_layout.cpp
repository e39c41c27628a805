#include "runtime/replay/arena_layout.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

namespace bide {
namespace {

using Block = ArenaLayout::Block;

/// Only this many are fitted to each other, which takes quadratic time.
constexpr size_t kLargeBlocks = 2048;

/// The largest first, each into the tightest gap among those that live when it does. Returns the bytes used.
int64_t placeBySize(std::span<const Block> blocks, std::span<const size_t> order, std::vector<int64_t>& offsets) {
  std::vector<size_t> byOffset;
  int64_t total = 0;
  for (size_t index : order) {
    const Block& block = blocks[index];
    int64_t bytes = ArenaLayout::align(block.bytes);
    int64_t end = 0;
    int64_t best = -1;
    int64_t bestGap = INT64_MAX;
    for (size_t other : byOffset) {
      if (blocks[other].last < block.first || block.last < blocks[other].first) continue;
      if (int64_t gap = offsets[other] - end; gap >= bytes && gap < bestGap) best = end, bestGap = gap;
      end = std::max(end, offsets[other] + ArenaLayout::align(blocks[other].bytes));
    }
    offsets[index] = best >= 0 ? best : end;
    total = std::max(total, offsets[index] + bytes);
    byOffset.insert(std::ranges::upper_bound(byOffset, offsets[index], {}, [&](size_t i) { return offsets[i]; }),
                    index);
  }
  return total;
}

/// In the order of their first use, each where one that has ended was, if that is less than twice its size.
int64_t placeByTime(std::span<const Block> blocks, std::span<size_t> order, int64_t total,
                    std::vector<int64_t>& offsets) {
  using Range = std::pair<int64_t, int64_t>;  // Bytes, and offset.
  std::ranges::stable_sort(order, {}, [&](size_t index) { return blocks[index].first; });
  std::multimap<size_t, Range> busy;
  std::set<Range> idle;
  for (size_t index : order) {
    for (; !busy.empty() && busy.begin()->first < blocks[index].first; busy.erase(busy.begin()))
      idle.insert(busy.begin()->second);
    Range range{ArenaLayout::align(blocks[index].bytes), total};
    if (auto fit = idle.lower_bound({range.first, 0}); fit != idle.end() && fit->first < 2 * range.first) {
      range = idle.extract(fit).value();
    } else {
      total += range.first;
    }
    offsets[index] = range.second;
    busy.emplace(blocks[index].last, range);
  }
  return total;
}

}  // namespace

ArenaLayout::ArenaLayout(std::span<const Block> blocks) : offsets(blocks.size()) {
  std::vector<size_t> order(blocks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return blocks[index].bytes; });
  size_t large = std::min(order.size(), kLargeBlocks);
  bytes = placeBySize(blocks, std::span(order).first(large), offsets);
  bytes = placeByTime(blocks, std::span(order).subspan(large), bytes, offsets);
}

}  // namespace bide
