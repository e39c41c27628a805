// The sizes of a graph's tensors. They are constants of a program until they are seen to change.
#pragma once

#include "codegen/interface.h"
#include "tracer/graph/graph.h"

namespace bide {

/// What differs between recordings along one path of the trie, apart from offsets and run-time numbers.
struct Shape {
  explicit Shape(const Graph& graph);
  bool operator==(const Shape&) const = default;

  std::vector<const OpMeta*> metas;
  /// Of each buffer.
  std::vector<int64_t> elements;
};

/// Polynomials over symbols that give every size, stride and offset of several shapes. They are guessed from those
/// samples, and checked against each graph that they are to serve.
class SymbolicSizes {
 public:
  /// Makes this shape match too.
  void generalize(const Shape& shape, const std::vector<int64_t>& offsets);
  /// The values of the symbols that give this graph's sizes, if there are any such and the program suits them.
  std::optional<std::vector<int64_t>> match(const Graph& graph) const;
  /// Puts the polynomials in place of the sizes of a matching graph's trace.
  void applyTo(compiler::Trace& trace) const;

  bool isSymbolic() const { return samples_.size() > 1; }

  void appendTo(std::vector<int64_t>& key) const;

 private:
  friend class PrefixMatcher;
  class Fitter;
  /// The number at `position` is `factor` times the symbol.
  struct Symbol {
    size_t position;
    int64_t factor;
    int64_t hint;
    bool isSize;
  };

  std::vector<std::vector<int64_t>> samples_;
  std::vector<Symbol> symbols_;
  /// For each node, the longest sum that a program for these samples computes accurately.
  std::vector<int64_t> maxTerms_;
  std::vector<compiler::Size> exprs_;
  /// For each number of a sample.
  std::vector<int> exprOf_;
};

}  // namespace bide
