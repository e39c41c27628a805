// The ops that have been recorded and not yet run.
#pragma once

#include "runtime/base/thread_mode.h"
#include "runtime/collective.h"
#include "tracer/graph/lazy_storage.h"
#include "tracer/graph/trie.h"

namespace bide {

struct Graph {
  struct Operand {
    int buffer;
    int64_t offset;
  };
  struct Node {
    const OpMeta& meta() const { return *opMeta; }

    TrieNode* trieNode;
    const OpMeta* opMeta;
    int firstOperand;
    /// Results have buffers of their own, one after the other.
    int firstResult;
    int firstScalar;
    ThreadId thread;
    bool inBackward;
  };

  std::span<const Operand> operandsOf(const Node& node) const {
    return std::span(operands).subspan(node.firstOperand, node.meta().operands.size());
  }
  std::span<const int64_t> scalarsOf(size_t node) const {
    size_t end = node + 1 < nodes.size() ? nodes[node + 1].firstScalar : scalars.size();
    return std::span(scalars).first(end).subspan(nodes[node].firstScalar);
  }
  /// The buffers that a node makes or updates.
  c10::SmallVector<int, 4> writtenBy(const Node& node) const;
  /// Which buffers can still be read.
  std::vector<bool> liveness() const;
  /// Which nodes the final contents of the `wanted` buffers depend on.
  std::vector<bool> nodesFor(std::vector<bool> wanted) const;
  /// Which buffers depend on any of the `sources`, which are nodes.
  std::vector<bool> dependentsOf(std::span<const int> sources) const;
  /// Whether it updates a tensor that existed before it, and that can still be read.
  bool updatesInputs(const std::vector<bool>& live) const;
  /// The most memory that the results would take at one time, op by op.
  int64_t peakBytes(const std::vector<bool>& live) const;
  void clear();

  c10::Stream stream{c10::Stream::DEFAULT, c10::Device(c10::kCPU)};
  std::vector<Node> nodes;
  std::vector<Operand> operands;
  std::vector<int64_t> scalars;
  std::vector<LazyStorage*> buffers;
  /// The first node of a backward pass, and those that check indices.
  std::vector<int> backwardChecks;
  Collectives collectives;
  bool hasChecks = false;
  /// Those that no earlier graph had.
  size_t newNodes = 0;
  /// Of all its buffers.
  int64_t bytes = 0;
  /// How many nodes the graphs before it have had. A node's position is this plus its number.
  int64_t firstPosition = 0;
  bool hasBackward = false;
};

}  // namespace bide
