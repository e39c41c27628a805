// Regions: graphs of torch.compile, and segments of backward passes. The first run for some inputs records its ops one
// by one, and later runs add all those nodes to the graph in one go, with no dispatch and no tensors but the outputs.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <thread>

#include "tracer/graph/graph_builder.h"

namespace bide {

class RegionCache {
 public:
  struct Inputs {
    int64_t region;
    std::vector<at::Tensor> tensors;
    std::vector<int64_t> numbers;
    /// Whether it is a forward pass whose backward is to come.
    bool tracksGradients = false;
    /// Whether it does the same wherever in their storages the tensors lie. A graph may name an offset, and is not.
    bool isMovable = false;
    /// The caller has a scope that only replays, and flushes before it uses the outputs.
    bool isAlone = false;
    /// The graph is to be cut just where it would be if the ops came one by one.
    bool keepsCuts = false;
  };
  struct Outputs {
    std::vector<at::Tensor> tensors;
    std::vector<int64_t> numbers;
  };
  /// A buffer that the region uses: an input's, or its own.
  struct Slot {
    int input;
    int64_t bytes;
    c10::ScalarType dtype;
    /// The input's offset when the region was recorded.
    int64_t origin = 0;
    bool isOutput = false;
    /// The region sees the input as elements of another size, so it serves no other offset.
    bool isReinterpreted = false;
    /// It has no bytes, and has come into the graph as an input.
    bool isEmpty = false;
  };
  struct Output {
    int slot;
    Layout layout;
    int64_t offset;
    /// An earlier output or, counting from -1 down, an input that is this very tensor.
    std::optional<int> sameAs;
    /// No other tensor had its version counter, though others may lie in its storage.
    bool hasOwnVersion = false;
  };
  struct Recording {
    std::vector<Slot> slots;
    std::vector<const OpMeta*> nodes;
    /// For each node, its operands and then its results, with slots for buffers.
    std::vector<Graph::Operand> uses;
    std::vector<int64_t> scalars;
    std::vector<Output> outputs;
    std::vector<int64_t> numbers;
  };
  using Key = std::vector<int64_t>;

  /// All that decides which ops a region calls. Nothing if its ops could not be deferred.
  static std::optional<Key> keyOf(const Inputs& inputs);
  const Recording* find(const Key& key) const;
  static bool canReplay(const Recording& recording, const Inputs& inputs) BIDE_NEEDS_LOCK;
  /// Calls `onNode` after each node, with the bytes of the inputs that it has brought.
  static Outputs replay(const Recording& recording, const Inputs& inputs, GraphBuilder& builder,
                        c10::function_ref<void(int64_t)> onNode) BIDE_NEEDS_LOCK;

  void beginCapture(Key key, const Graph& graph, bool keepsCuts);
  /// Keeps the nodes since `beginCapture`, unless `outputs` is null. Returns the positions of those that use another
  /// tensor than the inputs and each other's results, with which nothing is kept.
  std::vector<int64_t> finishCapture(const Graph& graph, const Inputs& inputs, const Outputs* outputs);

  bool forbidsCut(const Graph& graph) const { return isUnderWay(graph) && !capture_->keepsCuts; }
  void noteRecordedOp();
  void noteFlush(const Graph& graph);
  void abortCapture() { capture_.reset(); }
  /// Must be called when OpMetas are dropped.
  void forget();

 private:
  struct Capture {
    Key key;
    std::thread::id thread;
    size_t firstNode;
    size_t firstBuffer;
    bool keepsCuts;
  };
  class Collector;

  bool isUnderWay(const Graph& graph) const { return capture_ && graph.nodes.size() > capture_->firstNode; }

  std::optional<Capture> capture_;
  absl::flat_hash_map<Key, Recording> recordings_;
  size_t storedUses_ = 0;
};

}  // namespace bide
