// One backward pass, taken in stretches of steps. A stretch that has come before is a region: its ops join the graph at
// once, and its autograd nodes do not run.
#pragma once

#include "tracer/autograd/backward_graph.h"
#include "tracer/record/backward_history.h"
#include "tracer/record/region_cache.h"

namespace bide {

class BackwardPass {
 public:
  /// Where a gradient goes. Other threads' passes may share a leaf's.
  struct Place {
    std::unique_lock<std::mutex> lock() const;

    at::Tensor* tensor;
    torch::autograd::Node* leaf = nullptr;
  };

  /// Null if the graph is better left to the engine.
  static std::shared_ptr<BackwardPass> of(torch::autograd::Edge root, c10::Stream stream);

  const BackwardGraph& graph() const { return graph_; }
  void start(at::Tensor gradient) { gradients_[root_.input_nr] = std::move(gradient); }
  /// None of these steps has hooks.
  void take(size_t begin, size_t end);
  /// For a step that the engine runs.
  at::Tensor handOver(size_t step);

 private:
  /// What the steps from `begin` to `end` have to do with the others.
  struct Stretch {
    size_t begin;
    size_t end;
    /// The gradients that have arrived, among those that it reads or adds to, and their numbers.
    std::vector<at::Tensor> incoming;
    std::vector<int> incomingNumbers;
    /// The later steps' gradients that it adds to, then its leaves'.
    std::vector<Place> results;
  };

  Stretch survey(size_t begin, size_t end);
  std::optional<Regions::Inputs> inputsOf(const Stretch& stretch) const;
  void runNodes(const Stretch& stretch);
  void capture(const Stretch& stretch, const Regions::Inputs& inputs);
  void accept(const Stretch& stretch, Regions::Outputs outputs);

  torch::autograd::Edge root_;
  c10::Device device_{c10::kCPU};
  BackwardGraph graph_;
  /// Null if no replay is to be tried.
  std::shared_ptr<BackwardHistory> history_;
  std::vector<at::Tensor> gradients_;
  size_t replayedSteps_ = 0;
  at::Tensor handedOver_;
};

}  // namespace bide
