// Owns the pending graph, and is the only way to add a node to it.
#pragma once

#include "tracer/graph/graph.h"

namespace bide {

class GraphBuilder {
 public:
  struct Operand {
    /// A tensor over the operand's storage, whose version counter it shares.
    const at::Tensor* tensor = nullptr;
    /// In place of that, for a value that a replayed region has made.
    LazyStorage* buffer = nullptr;
    int64_t offset = 0;
  };
  enum class Status : uint8_t {
    Appended,
    /// An operand's memory is not PyTorch's alone, is too small, or overlaps one that is written.
    Refused,
    /// The graph sees an operand's storage as a dtype that cannot stand for the operand's.
    OtherDtype,
  };
  struct Outcome {
    Status status;
    /// Where in the random stream the op draws.
    PhiloxState draws{};
    /// Of the inputs that the graph did not have before.
    int64_t inputBytes = 0;
  };
  using MakeResult = c10::function_ref<LazyStorage&(const OpMeta::Result&)>;

  const Graph& graph() const { return graph_; }
  Trie& trie() { return *trie_; }
  const OpMeta* findMeta(const CallKey& key) { return trie_->findMeta(cursor(), key); }

  /// That of the node that came next the last time, if any did.
  const OpMeta* predictedMeta() { return cursor().predicted != nullptr ? cursor().predicted->meta : nullptr; }

  /// Leaves the graph and the operands as they were unless the node is appended.
  Outcome append(const OpMeta& meta, std::span<const Operand> operands, std::span<const int64_t> scalars,
                 c10::function_ref<at::Generator()> generator, MakeResult makeResult) BIDE_NEEDS_LOCK;
  /// Says what the latest node stands for.
  void attach(std::shared_ptr<Collective> collective) {
    graph_.collectives[static_cast<int>(graph_.nodes.size()) - 1] = std::move(collective);
  }
  /// After the graph has run: hands each buffer's memory to its storage, and starts an empty graph.
  void finishGraph() BIDE_NEEDS_LOCK;

  /// Defers the allocation of a storage's memory, which fusion may make needless.
  LazyStorage& allocateLazily(c10::StorageImpl& storage, int64_t bytes) BIDE_NEEDS_LOCK;
  /// Allocates a lazily allocated buffer that no op has used.
  void allocateNow(LazyStorage& buffer) BIDE_NEEDS_LOCK;
  void allocateAllNow() BIDE_NEEDS_LOCK;

  /// Keeps what is known of an ordinary storage for as long as nothing writes it, if its writes can be seen.
  void watch(c10::StorageImpl& storage, KnownContents known) BIDE_NEEDS_LOCK;
  /// For one that the graph does not use.
  void unwatch(LazyStorage& buffer) BIDE_NEEDS_LOCK;
  void unwatchAll() BIDE_NEEDS_LOCK;

  void setHasBackward(bool hasBackward) { graph_.hasBackward = hasBackward; }
  // These are for an empty graph.
  void setStream(c10::Stream stream) { graph_.stream = stream; }
  void setAdoptsFileSlices(bool adopts) { adoptsFileSlices_ = adopts; }
  void forgetPaths() { trie_ = std::make_unique<Trie>(); }

 private:
  struct OperandIds {
    /// As `TrieNode` has them.
    c10::SmallVector<int64_t, 8> words;
    int64_t inputBytes = 0;
  };

  TrieNode& cursor() { return graph_.nodes.empty() ? *trie_->root() : *graph_.nodes.back().trieNode; }
  void addBuffer(LazyStorage& buffer, c10::ScalarType dtype);
  void removeUnallocated(LazyStorage& buffer);
  /// Null if the operand's storage cannot join a graph.
  LazyStorage* bufferFor(const Operand& operand, c10::ScalarType dtype, OperandIds& operandIds) BIDE_NEEDS_LOCK;
  Status addOperands(const OpMeta& meta, std::span<const Operand> operands, OperandIds& operandIds) BIDE_NEEDS_LOCK;
  /// Takes the graph back to these numbers of buffers and operands.
  void removeOperands(size_t buffers, size_t operands) BIDE_NEEDS_LOCK;
  /// Null if the operands overlap in a way that eager has to deal with.
  TrieNode* findTrieNode(const OpMeta& meta, const OperandIds& operandIds, std::span<const Graph::Operand> operands);

  Graph graph_;
  std::unique_ptr<Trie> trie_ = std::make_unique<Trie>();
  /// Lazily allocated buffers that no op has used yet.
  std::vector<LazyStorage*> unallocated_;
  /// Those that the graph does not use.
  std::vector<LazyStorage*> watched_;
  bool adoptsFileSlices_ = true;
};

}  // namespace bide
