#include "tracer/execute/prefix_matcher.h"

namespace bide {

Forecast::Forecast(const Variant& expected) : expected_(expected), nextLayout_(expected.live.size()) {
  const Sizes& sizes = expected.sizes;
  symbols_.assign(sizes.isGeneral() ? sizes.symbols_.size() : expected.offsets.symbolCount(), -1);
  if (!sizes.isGeneral()) return;
  firstOffset_ = sizes.formOf_.size() - expected.offsets.count();
  formValues_.assign(sizes.forms_.size(), -1);
}

bool Forecast::check(const Graph& graph) {
  if (graph.nodes.size() > expected_.path.size()) return false;
  for (; nodes_ < graph.nodes.size(); ++nodes_) {
    const Graph::Node& node = graph.nodes[nodes_];
    if (node.place != expected_.path[nodes_]) return false;
    size_t endBuffer = node.firstResult + node.signature().results.size();
    if (!(expected_.sizes.isGeneral() ? checkGeneral(graph, endBuffer) : checkFixed(graph, endBuffer))) return false;
  }
  return true;
}

bool Forecast::checkFixed(const Graph& graph, size_t endBuffer) {
  const Graph::Node& node = graph.nodes[nodes_];
  if (node.recordedAs != expected_.shape.signatures[nodes_]) return false;
  for (; buffers_ < endBuffer; ++buffers_) {
    if (graph.buffers[buffers_]->elements() != expected_.shape.elements[buffers_]) return false;
  }
  size_t number = node.firstOperand;
  return std::ranges::all_of(graph.operandsOf(node), [&](const Graph::Operand& operand) {
    return expected_.offsets.follows(number++, operand.offset, symbols_);
  });
}

bool Forecast::checkGeneral(const Graph& graph, size_t endBuffer) {
  const Graph::Node& node = graph.nodes[nodes_];
  auto noteLayout = [&](const Layout& layout) {
    for (int64_t size : layout.sizes) note(nextLayout_++, size);
    for (int64_t stride : layout.strides) note(nextLayout_++, stride);
  };
  for (const Signature::Operand& operand : node.signature().operands) noteLayout(operand.layout);
  for (const Signature::Result& result : node.signature().results) noteLayout(result.layout);
  for (; buffers_ < endBuffer; ++buffers_) note(buffers_, graph.buffers[buffers_]->elements());
  size_t position = firstOffset_ + node.firstOperand;
  for (const Graph::Operand& operand : graph.operandsOf(node)) note(position++, operand.offset);
  for (; !unchecked_.empty() && valueOf(unchecked_.front().form) >= 0; unchecked_.pop_front()) {
    if (valueOf(unchecked_.front().form) != unchecked_.front().value) return false;
  }
  return true;
}

void Forecast::note(size_t position, int64_t value) {
  const Sizes& sizes = expected_.sizes;
  int form = sizes.formOf_[position];
  if (formValues_[form] == value) return;
  for (size_t i = 0; i < symbols_.size(); ++i) {
    // Any number of the same form gives the symbol, and one may come long before the number that it was made for.
    if (symbols_[i] < 0 && sizes.formOf_[sizes.symbols_[i].position] == form)
      symbols_[i] = value / sizes.symbols_[i].factor;
  }
  unchecked_.push_back({nodes_, form, value});
}

int64_t Forecast::valueOf(int form) {
  const compiler::Size& size = expected_.sizes.forms_[form];
  auto isMissing = [&](const compiler::Size::Token& token) {
    return token.kind == compiler::Size::Token::Kind::Symbol && symbols_[token.value] < 0;
  };
  if (formValues_[form] < 0 && std::ranges::none_of(size.program, isMissing))
    formValues_[form] = size.evaluate(symbols_);
  return formValues_[form];
}

}  // namespace bide
