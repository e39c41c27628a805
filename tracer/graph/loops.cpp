#include "tracer/graph/loops.h"

#include <absl/container/flat_hash_map.h>
#include <absl/hash/hash.h>
#include <absl/types/span.h>

namespace bide {
namespace {

constexpr int kMinRounds = 3;
// These keep the search linear in the nodes.
constexpr int kMaxPeriod = 1024;
constexpr int kMaxPeriodsTried = 64;

/// For each op, where it next comes again, or else the end.
std::vector<int> nextOccurrences(std::span<const ShapeClass* const> ops) {
  auto count = static_cast<int>(ops.size());
  std::vector<int> next(count);
  absl::flat_hash_map<const ShapeClass*, int> latest;
  for (int i = count - 1; i >= 0; --i) next[i] = std::exchange(latest.try_emplace(ops[i], count).first->second, i);
  return next;
}

}  // namespace

std::vector<Loop> findLoops(const Graph& graph) {
  std::vector<const ShapeClass*> ops;
  ops.reserve(graph.nodes.size());
  for (const Graph::Node& node : graph.nodes) ops.push_back(node.meta().shapeClass);
  std::vector<int> next = nextOccurrences(ops);
  std::vector<Loop> loops;
  for (int first = 0; first < std::ssize(ops);) {
    Loop best{};
    int reach = 0;
    int longest = std::min(kMaxPeriod, (static_cast<int>(ops.size()) - first) / kMinRounds);
    for (int again = next[first], tries = 0; again - first <= longest && tries < kMaxPeriodsTried;
         again = next[again], ++tries) {
      int period = again - first;
      // A multiple of a period reaches just as far.
      if (best.period != 0 && period % best.period == 0 && period < reach) continue;
      auto length = static_cast<int>(std::mismatch(ops.begin() + again, ops.end(), ops.begin() + first).first -
                                     (ops.begin() + first));
      if (length < kMinRounds * period || length <= reach) continue;
      reach = length;
      best = {first, period, length / period, absl::HashOf(absl::MakeConstSpan(ops).subspan(first, period))};
    }
    if (best.period != 0) loops.push_back(best);
    first += std::max(1, best.period * best.rounds);
  }
  return loops;
}

}  // namespace bide
