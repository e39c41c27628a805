// Checks a graph against the specialization that it is expected to be, while it is being recorded.
#pragma once

#include <deque>

#include "tracer/cache/specialization.h"

namespace bide {

class PrefixMatcher {
 public:
  explicit PrefixMatcher(const Specialization& expected);

  /// Looks at the nodes that are new. False once the graph cannot be the specialization's.
  bool check(const Graph& graph);
  /// Fewer than there are, while a node has a size whose symbol only a later node gives.
  size_t nodesConfirmed() const { return unchecked_.empty() ? nodes_ : unchecked_.front().node; }
  /// Negative until they are known.
  const std::vector<int64_t>& symbols() const { return symbols_; }

 private:
  struct Number {
    size_t node;
    int expr;
    int64_t value;
  };

  bool checkFixed(const Graph& graph, size_t endBuffer);
  bool checkSymbolic(const Graph& graph, size_t endBuffer);
  void note(size_t position, int64_t value);
  /// Negative while a symbol is missing.
  int64_t valueOf(int expr);

  const Specialization& expected_;
  size_t nodes_ = 0;
  size_t buffers_ = 0;
  std::vector<int64_t> symbols_;
  /// With symbolic sizes: where the next layout and the first offset are among the numbers of `SymbolicSizes`.
  size_t nextLayout_;
  size_t firstOffset_ = 0;
  std::vector<int64_t> exprValues_;
  std::deque<Number> unchecked_;
};

}  // namespace bide
