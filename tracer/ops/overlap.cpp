#include "tracer/ops/overlap.h"

#include <map>

namespace bide {
namespace {

/// Steps of the search. Views that slicing gives are decided in a few.
constexpr int kBudget = 64;

/// A term `stride * k` of a sum, with `k` between two bounds.
struct Term {
  int64_t stride;
  int64_t low;
  int64_t high;
};

/// Whether terms in falling order of stride can add up to `target`. Gives up, with yes, when the budget is spent.
bool canReach(std::span<const Term> terms, int64_t target, int& budget) {
  if (terms.empty()) return target == 0;
  int64_t restLow = 0;
  int64_t restHigh = 0;
  for (const Term& term : terms.subspan(1)) {
    restLow += term.stride * term.low;
    restHigh += term.stride * term.high;
  }
  const Term& term = terms.front();
  int64_t last = std::min(term.high, ((target - restLow) / term.stride) + 1);
  for (int64_t k = std::max(term.low, ((target - restHigh) / term.stride) - 1); k <= last; ++k) {
    int64_t rest = target - (k * term.stride);
    if (rest < restLow || rest > restHigh) continue;
    if (--budget < 0 || canReach(terms.subspan(1), rest, budget)) return true;
  }
  return false;
}

}  // namespace

bool mayOverlapItself(const Layout& layout) {
  if (layout.numel() == 0) return false;
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> dims;
  for (size_t dim = 0; dim < layout.sizes.size(); ++dim) {
    if (layout.sizes[dim] > 1) dims.emplace_back(layout.strides[dim], layout.sizes[dim]);
  }
  std::ranges::sort(dims);
  // Two elements meet if some steps along one dimension can be undone along those with smaller strides.
  c10::SmallVector<Term, 6> terms;
  int budget = kBudget;
  for (auto [stride, size] : dims) {
    terms.insert(terms.begin(), {stride, 1, size - 1});
    if (stride == 0 || canReach(terms, 0, budget)) return true;
    terms.front().low = 1 - size;
  }
  return false;
}

bool mayOverlap(const Layout& a, int64_t aOffset, const Layout& b, int64_t bOffset) {
  if (a.span() == 0 || b.span() == 0 || aOffset + a.span() <= bOffset || bOffset + b.span() <= aOffset) return false;
  std::map<int64_t, Term, std::greater<>> byStride;
  for (size_t dim = 0; dim < a.sizes.size(); ++dim) byStride[a.strides[dim]].high += a.sizes[dim] - 1;
  for (size_t dim = 0; dim < b.sizes.size(); ++dim) byStride[b.strides[dim]].low -= b.sizes[dim] - 1;
  std::vector<Term> terms;
  for (const auto& [stride, term] : byStride) {
    if (stride != 0) terms.push_back({stride, term.low, term.high});
  }
  int budget = kBudget;
  return canReach(terms, bOffset - aOffset, budget);
}

}  // namespace bide
