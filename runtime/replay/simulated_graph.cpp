#include "runtime/replay/simulated_graph.h"

#include <cstring>
#include <deque>

namespace bide {
namespace {

class SimulatedGraph final : public gpu::DeviceGraph {
 public:
  Node add(const Launch& launch) override { return &nodes_.emplace_back(actionOf(launch)); }
  Node add(const Copy& copy) override { return &nodes_.emplace_back(actionOf(copy)); }
  void add(Action call) override { nodes_.push_back(std::move(call)); }
  void instantiate() override {}
  void update(Node node, const Launch& launch) override { *static_cast<Action*>(node) = actionOf(launch); }
  void update(Node node, const Copy& copy) override { *static_cast<Action*>(node) = actionOf(copy); }
  void launch(c10::Stream) override {
    for (const Action& node : nodes_) node();
  }

 private:
  static Action actionOf(const Launch& launch) {
    return [launch] { compiler::simulate(*launch.kernel, launch.words.data(), launch.blocks, launch.count); };
  }
  static Action actionOf(const Copy& copy) {
    return [copy] { std::memcpy(copy.to, copy.from, copy.bytes); };
  }

  std::deque<Action> nodes_;
};

}  // namespace

std::unique_ptr<gpu::DeviceGraph> beginSimulatedGraph() { return std::make_unique<SimulatedGraph>(); }

}  // namespace bide
