// One backward pass, taken in segments of tasks. A segment that has come before is a region: its ops join the graph in
// one go, and its autograd nodes do not run.
#pragma once

#include "tracer/autograd/backward_graph.h"
#include "tracer/record/backward_history.h"
#include "tracer/record/region_cache.h"

namespace bide {

class BackwardReplay {
 public:
  /// Where a gradient goes. Other threads' passes may share a leaf's.
  struct GradSlot {
    std::unique_lock<std::mutex> lock() const;

    at::Tensor* tensor;
    torch::autograd::Node* leaf = nullptr;
  };

  /// Null if the graph is better left to the engine.
  static std::shared_ptr<BackwardReplay> of(torch::autograd::Edge root, c10::Stream stream,
                                            std::span<const BackwardGraph::NodePointer> wanted);

  /// The node that a pass is running on this thread, if any.
  static BackwardGraph::NodePointer runningNode();

  const BackwardGraph& graph() const { return graph_; }
  void start(at::Tensor gradient) { gradients_[root_.input_nr] = std::move(gradient); }
  /// No leaf among these tasks had hooks when the pass began.
  void take(size_t begin, size_t end);
  /// For a task that the engine runs.
  at::Tensor handOver(size_t task);

 private:
  /// What the tasks from `begin` to `end` have to do with the others.
  struct Segment {
    size_t begin;
    size_t end;
    /// The gradients that have arrived, among those that it reads or adds to, and their numbers.
    std::vector<at::Tensor> incoming;
    std::vector<int> incomingNumbers;
    /// The later tasks' gradients that it adds to, then its leaves'.
    std::vector<GradSlot> results;
    /// Of what each task has saved.
    std::vector<size_t> hashes;
  };

  void takeSegment(size_t begin, size_t end);
  Segment survey(size_t begin, size_t end);
  std::optional<RegionCache::Inputs> inputsOf(Segment& segment);
  void runNode(const BackwardGraph::Task& task);
  void runNodes(const Segment& segment);
  void capture(const Segment& segment, const RegionCache::Inputs& inputs);
  void accept(const Segment& segment, RegionCache::Outputs outputs);

  torch::autograd::Edge root_;
  c10::Device device_{c10::kCPU};
  BackwardGraph graph_;
  /// Null if no replay is to be tried.
  std::shared_ptr<BackwardHistory> history_;
  /// For each task, whether it stays out of regions.
  std::vector<bool> isApart_;
  bool hasPackedTensors_ = false;
  /// Which may have added hooks.
  bool hasRunUsersCode_ = false;
  std::vector<at::Tensor> gradients_;
  size_t replayedTasks_ = 0;
  at::Tensor handedOver_;
};

}  // namespace bide
