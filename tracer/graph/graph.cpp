#include "tracer/graph/graph.h"

namespace bide {

c10::SmallVector<int, 4> Graph::writtenBy(const Node& node) const {
  const OpMeta& meta = node.meta();
  c10::SmallVector<int, 4> written;
  for (size_t i = 0; i < meta.results.size(); ++i) written.push_back(node.firstResult + static_cast<int>(i));
  for (size_t i = 0; i < meta.operands.size(); ++i) {
    if (meta.operands[i].written) written.push_back(operandsOf(node)[i].buffer);
  }
  return written;
}

std::vector<bool> Graph::liveness() const {
  std::vector<bool> live(buffers.size());
  for (size_t i = 0; i < buffers.size(); ++i) live[i] = buffers[i]->keepAlive || buffers[i]->isLive();
  return live;
}

std::vector<bool> Graph::nodesFor(std::vector<bool> wanted) const {
  std::vector<bool> needed(nodes.size());
  for (size_t i = nodes.size(); i-- > 0;) {
    needed[i] = std::ranges::any_of(writtenBy(nodes[i]), [&](int buffer) { return wanted[buffer]; });
    if (!needed[i]) continue;
    for (const Operand& operand : operandsOf(nodes[i])) wanted[operand.buffer] = true;
  }
  return needed;
}

int64_t Graph::peakBytes(const std::vector<bool>& live) const {
  std::vector<int> uses(buffers.size());
  for (const Operand& operand : operands) ++uses[operand.buffer];
  std::vector<bool> made(buffers.size());
  int64_t held = 0;
  int64_t peak = 0;
  for (const Node& node : nodes) {
    for (int buffer : writtenBy(node)) {
      if (!buffers[buffer]->input && !made[buffer]) held += buffers[buffer]->bytes;
      made[buffer] = !buffers[buffer]->input;
    }
    peak = std::max(peak, held);
    auto releaseIfDone = [&](int buffer) {
      if (made[buffer] && uses[buffer] == 0 && !live[buffer]) held -= buffers[buffer]->bytes;
    };
    for (const Operand& operand : operandsOf(node)) {
      --uses[operand.buffer];
      releaseIfDone(operand.buffer);
    }
    for (int i = 0; i < std::ssize(node.meta().results); ++i) releaseIfDone(node.firstResult + i);
  }
  return peak;
}

void Graph::clear() {
  nodes.clear();
  operands.clear();
  scalars.clear();
  buffers.clear();
  checks.clear();
  hasBackward = false;
}

}  // namespace bide
