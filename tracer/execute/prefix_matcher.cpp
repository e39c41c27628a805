#include "tracer/execute/prefix_matcher.h"

namespace bide {

PrefixMatcher::PrefixMatcher(const Specialization& expected) : expected_(expected), nextLayout_(expected.live.size()) {
  const SymbolicSizes& sizes = expected.sizes;
  symbols_.assign(sizes.isSymbolic() ? sizes.symbols_.size() : expected.offsets.symbolCount(), -1);
  if (!sizes.isSymbolic()) return;
  firstOffset_ = sizes.exprOf_.size() - expected.offsets.count();
  exprValues_.assign(sizes.exprs_.size(), -1);
}

bool PrefixMatcher::check(const Graph& graph) {
  if (graph.nodes.size() > expected_.path.size()) return false;
  for (; nodes_ < graph.nodes.size(); ++nodes_) {
    const Graph::Node& node = graph.nodes[nodes_];
    if (node.trieNode != expected_.path[nodes_]) return false;
    size_t endBuffer = node.firstResult + node.meta().results.size();
    if (!(expected_.sizes.isSymbolic() ? checkSymbolic(graph, endBuffer) : checkFixed(graph, endBuffer))) return false;
  }
  return true;
}

bool PrefixMatcher::checkFixed(const Graph& graph, size_t endBuffer) {
  const Graph::Node& node = graph.nodes[nodes_];
  if (node.opMeta != expected_.shape.metas[nodes_]) return false;
  for (; buffers_ < endBuffer; ++buffers_) {
    if (graph.buffers[buffers_]->elements() != expected_.shape.elements[buffers_]) return false;
  }
  size_t number = node.firstOperand;
  return std::ranges::all_of(graph.operandsOf(node), [&](const Graph::Operand& operand) {
    return expected_.offsets.follows(number++, operand.offset, symbols_);
  });
}

bool PrefixMatcher::checkSymbolic(const Graph& graph, size_t endBuffer) {
  const Graph::Node& node = graph.nodes[nodes_];
  auto noteLayout = [&](const Layout& layout) {
    for (int64_t size : layout.sizes) note(nextLayout_++, size);
    for (int64_t stride : layout.strides) note(nextLayout_++, stride);
  };
  for (const OpMeta::Operand& operand : node.meta().operands) noteLayout(operand.layout);
  for (const OpMeta::Result& result : node.meta().results) noteLayout(result.layout);
  for (; buffers_ < endBuffer; ++buffers_) note(buffers_, graph.buffers[buffers_]->elements());
  size_t position = firstOffset_ + node.firstOperand;
  for (const Graph::Operand& operand : graph.operandsOf(node)) note(position++, operand.offset);
  for (; !unchecked_.empty() && valueOf(unchecked_.front().expr) >= 0; unchecked_.pop_front()) {
    if (valueOf(unchecked_.front().expr) != unchecked_.front().value) return false;
  }
  return true;
}

void PrefixMatcher::note(size_t position, int64_t value) {
  const SymbolicSizes& sizes = expected_.sizes;
  int expr = sizes.exprOf_[position];
  if (exprValues_[expr] == value) return;
  for (size_t i = 0; i < symbols_.size(); ++i) {
    // Any number of the same form gives the symbol, and one may come long before the number that it was made for.
    if (symbols_[i] < 0 && sizes.exprOf_[sizes.symbols_[i].position] == expr)
      symbols_[i] = value / sizes.symbols_[i].factor;
  }
  unchecked_.push_back({nodes_, expr, value});
}

int64_t PrefixMatcher::valueOf(int expr) {
  const compiler::Size& size = expected_.sizes.exprs_[expr];
  auto isMissing = [&](const compiler::Size::Token& token) {
    return token.kind == compiler::Size::Token::Kind::Symbol && symbols_[token.value] < 0;
  };
  if (exprValues_[expr] < 0 && std::ranges::none_of(size.program, isMissing))
    exprValues_[expr] = size.evaluate(symbols_);
  return exprValues_[expr];
}

}  // namespace bide
