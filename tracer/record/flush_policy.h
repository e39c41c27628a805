// Where a graph ends when nothing reads it, and which ops are not worth deferring.
#pragma once

#include "tracer/graph/graph.h"

namespace bide {

/// Notices a program that reads a value after every op. It has nothing to fuse, so its ops had better run eagerly.
class ReadAfterEachOp {
 public:
  void noteFlush(size_t nodes) { loneOps_ = nodes == 1 ? loneOps_ + 1 : 0; }
  void noteRead() { awaitsRead_ = false; }
  void noteOp() { awaitsRead_ = true; }
  /// For the first op of a graph. A second op with no read between ends the pattern.
  bool holds();

 private:
  int64_t loneOps_ = 0;
  bool awaitsRead_ = false;
};

/// Notices a long run of small ops in which nothing repeats. Recording those would only add to their time, so they run
/// eagerly for a while. Each such rest is longer, and so is the look for a loop that follows it.
class NoRepeats {
 public:
  /// For a graph that has ended only because it was long.
  void noteFlush(const Graph& graph);
  bool holds() const { return rest_ > 0; }
  void noteOp() { --rest_; }

 private:
  size_t newOps_ = 0;
  size_t enough_ = 2048;
  size_t rest_ = 0;
  bool hasRepeated_ = false;
};

/// Whether an op on scalars that are all ready should run eagerly.
bool isSmallAndReady(const OpCall& call);
/// Whether it is a `cat` of many tensors that are all ready.
bool joinsManyReadyPieces(const OpCall& call);

/// Ends a graph between the iterations of a loop, or before it holds too much. It is reset at each flush.
class FlushPolicy {
 public:
  using Question = c10::function_ref<bool()>;

  /// Why the graph should be flushed before this op, or null. The op's `meta` need not be known.
  const char* reasonBefore(const Graph& graph, c10::Device device, const OpMeta* meta, Question buildsAutogradGraph);
  /// Whether the length of the graph could give a reason between these ops, which build no autograd graph.
  bool mayCutAmong(const Graph& graph, std::span<const OpMeta* const> ops) const;
  /// Notes an op that has been recorded, and the bytes of the inputs that it brought.
  void note(Question buildsAutogradGraph, int64_t inputBytes);

  bool isInTrainingStep() const { return tracksGradients_; }
  bool sawBackward() const { return sawBackward_; }

 private:
  bool tracksGradients_ = false;
  bool sawBackward_ = false;
  /// One without `create_graph`. The results of the other kind go on into a loss.
  bool sawFinalBackward_ = false;
  int64_t unscannedBytes_ = 0;
};

}  // namespace bide
