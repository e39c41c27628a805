// Checks a graph against the variant that it is expected to be, while it is being recorded.
#pragma once

#include <deque>

#include "tracer/cache/specialization.h"

namespace bide {

class Forecast {
 public:
  explicit Forecast(const Variant& expected);

  /// Looks at the nodes that are new. False once the graph cannot be the variant's.
  bool check(const Graph& graph);
  /// Fewer than there are, while a node has a size whose symbol only a later node gives.
  size_t nodesBorneOut() const { return unchecked_.empty() ? nodes_ : unchecked_.front().node; }
  /// Negative until they are known.
  const std::vector<int64_t>& symbols() const { return symbols_; }

 private:
  struct Number {
    size_t node;
    int form;
    int64_t value;
  };

  bool checkFixed(const Graph& graph, size_t endBuffer);
  bool checkGeneral(const Graph& graph, size_t endBuffer);
  void note(size_t position, int64_t value);
  /// Negative while a symbol is missing.
  int64_t valueOf(int form);

  const Variant& expected_;
  size_t nodes_ = 0;
  size_t buffers_ = 0;
  std::vector<int64_t> symbols_;
  /// With general sizes: where the next layout and the first offset are among the numbers of `Sizes`.
  size_t nextLayout_;
  size_t firstOffset_ = 0;
  std::vector<int64_t> formValues_;
  std::deque<Number> unchecked_;
};

}  // namespace bide
