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
    Buffer* buffer = nullptr;
    int64_t offset = 0;
  };
  enum class Status : uint8_t {
    Appended,
    /// An operand's memory is not PyTorch's alone, is too small, or overlaps one that is written.
    Refused,
    /// The graph sees an operand's storage as another dtype.
    OtherDtype,
  };
  struct Outcome {
    Status status;
    /// Where in the random stream the op draws.
    PhiloxState draws{};
    /// Of the inputs that the graph did not have before.
    int64_t inputBytes = 0;
  };
  using MakeResult = c10::function_ref<Buffer&(const Signature::Result&)>;

  const Graph& graph() const { return graph_; }
  Trie& trie() { return *trie_; }
  const Signature* findSignature(const CallKey& key) { return trie_->findSignature(cursor(), key); }

  /// Leaves the graph and the operands as they were unless the node is appended.
  Outcome append(const Signature& signature, std::span<const Operand> operands, std::span<const int64_t> scalars,
                 c10::function_ref<at::Generator()> generator, MakeResult makeResult) BIDE_NEEDS_LOCK;
  /// After the graph has run: hands each buffer's memory to its storage, and starts an empty graph.
  void finishGraph() BIDE_NEEDS_LOCK;

  /// Puts off the allocation of a storage's memory, which fusion may make needless.
  Buffer& promise(c10::StorageImpl& storage, int64_t bytes) BIDE_NEEDS_LOCK;
  /// Allocates a promised buffer that no op has used.
  void settleBlank(Buffer& buffer) BIDE_NEEDS_LOCK;
  void settleBlanks() BIDE_NEEDS_LOCK;

  void setHasBackward(bool hasBackward) { graph_.hasBackward = hasBackward; }
  // These are for an empty graph.
  void setStream(c10::Stream stream) { graph_.stream = stream; }
  void setAdoptsFileSlices(bool adopts) { adoptsFileSlices_ = adopts; }
  void forgetPaths() { trie_ = std::make_unique<Trie>(); }

 private:
  struct Wiring {
    /// As `TrieNode` has them.
    c10::SmallVector<int64_t, 8> words;
    int64_t inputBytes = 0;
  };

  TrieNode& cursor() { return graph_.nodes.empty() ? *trie_->root() : *graph_.nodes.back().place; }
  void addBuffer(Buffer& buffer, c10::ScalarType dtype);
  void removeBlank(Buffer& buffer);
  /// Null if the operand's storage cannot join a graph.
  Buffer* bufferFor(const Operand& operand, c10::ScalarType dtype, Wiring& wiring) BIDE_NEEDS_LOCK;
  Status addOperands(const Signature& signature, std::span<const Operand> operands, Wiring& wiring) BIDE_NEEDS_LOCK;
  /// Takes the graph back to these numbers of buffers and operands.
  void removeOperands(size_t buffers, size_t operands) BIDE_NEEDS_LOCK;
  /// Null if the operands overlap in a way that eager has to deal with.
  TrieNode* findPlace(const Signature& signature, const Wiring& wiring, std::span<const Graph::Operand> operands);

  Graph graph_;
  std::unique_ptr<Trie> trie_ = std::make_unique<Trie>();
  /// Promised buffers that no op has used yet.
  std::vector<Buffer*> blanks_;
  bool adoptsFileSlices_ = true;
};

}  // namespace bide
