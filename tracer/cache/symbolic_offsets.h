// Where a graph's operands start in their buffers. An offset is a constant of the program until it is seen to change.
#pragma once

#include "codegen/interface.h"
#include "tracer/graph/graph.h"

namespace bide {

class SymbolicOffsets {
 public:
  explicit SymbolicOffsets(const Graph& graph);

  /// The values of the symbols that give this graph's offsets, if there are any such.
  std::optional<std::vector<int64_t>> match(const Graph& graph) const;
  /// Whether one operand's offset matches. It gives its value to a symbol that is still negative.
  bool follows(size_t operand, int64_t offset, std::vector<int64_t>& symbols) const;
  /// Makes this graph match too. Offsets that have moved together share a symbol, so that their distance stays known.
  void generalize(const Graph& graph);

  compiler::Size of(size_t operand) const;
  /// As they were in the last graph that was generalized, or else the first.
  std::vector<int64_t> sample() const;
  size_t count() const { return offsets_.size(); }
  size_t symbolCount() const { return factors_.size(); }
  void appendTo(std::vector<int64_t>& key) const;

 private:
  /// `base + factor * symbol`.
  struct Offset {
    int64_t base;
    int64_t sample;
    int symbol = -1;
  };

  std::vector<Offset> offsets_;
  std::vector<int64_t> factors_;
  int generalizations_ = 0;
};

}  // namespace bide
