#include "tracer/autograd/engine_bridge.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/graph_task.h>

#include "tracer/autograd/backward_replay.h"
#include "tracer/record/tracer.h"

namespace bide {
namespace {

using torch::autograd::edge_list;
using torch::autograd::variable_list;

/// The tasks up to a leaf that has hooks. Its edges lead to that leaf, and to the next stage, which runs after it.
class Stage final : public torch::autograd::Node {
 public:
  Stage(std::shared_ptr<BackwardReplay> pass, size_t begin, size_t end, edge_list edges)
      : Node(/*sequence_nr=*/0, std::move(edges)), pass_(std::move(pass)), begin_(begin), end_(end) {}

  std::string name() const override { return "bide::backward"; }

 private:
  variable_list apply(variable_list&& inputs) override {
    if (begin_ == 0) pass_->start(std::move(inputs[0]));
    if (begin_ == 0 && num_outputs() != 0) showRealNodes();
    pass_->take(begin_, end_);
    variable_list outputs(num_outputs());
    if (!outputs.empty()) outputs[0] = pass_->handOver(end_);
    return outputs;
  }

  /// A hook may ask the engine whether a node will run.
  void showRealNodes() const {
    auto* nodes = const_cast<std::unordered_set<Node*>*>(torch::autograd::get_current_graph_task_nodes_in_graph());
    nodes->reserve(nodes->size() + pass_->graph().tasks.size());
    for (const BackwardGraph::Task& task : pass_->graph().tasks) nodes->insert(&task.node());
  }

  std::shared_ptr<BackwardReplay> pass_;
  size_t begin_;
  size_t end_;
};

/// Releases of PyTorch differ in how they hold nodes.
template <typename Pointer = BackwardGraph::NodePointer, typename... Arguments>
Pointer makeStage(Arguments... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    return std::make_shared<Stage>(std::move(arguments)...);
  } else {
    return c10::make_intrusive<Stage>(std::move(arguments)...);
  }
}

at::Tensor tensorOf(c10::TensorImpl& impl) {
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(&impl));
}

bool isWatched() {
  return torch::autograd::AnomalyMode::is_enabled() || c10::impl::TorchDispatchModeTLS::any_modes_set() ||
         torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
}

}  // namespace

bool standInForRoot(c10::TensorImpl& root, c10::TensorImpl& standIn) {
  /// Each stage owns the next, so they are freed by recursion.
  constexpr int64_t kMaxStages = 4096;
  at::Tensor loss = tensorOf(root);
  if (!isPlain(loss) || !mayDefer(loss.device().type()) || !loss.grad_fn() || isWatched()) return false;
  c10::Stream stream = c10::impl::VirtualGuardImpl(loss.device().type()).getStream(loss.device());
  std::shared_ptr<BackwardReplay> pass = BackwardReplay::of(torch::autograd::impl::gradient_edge(loss), stream);
  if (!pass) return false;
  const std::vector<BackwardGraph::Task>& tasks = pass->graph().tasks;
  if (std::ranges::count_if(tasks, &BackwardGraph::Task::hasHooks) > kMaxStages) return false;

  BackwardGraph::NodePointer next;
  for (size_t end = tasks.size(), begin = end;; end = --begin) {
    while (begin > 0 && !tasks[begin - 1].hasHooks) --begin;
    edge_list edges;
    if (next) edges = {{*tasks[end].pointer, 0}, {std::move(next), 0}};
    next = makeStage(pass, begin, end, std::move(edges));
    next->add_input_metadata(loss);
    if (begin == 0) break;
  }
  torch::autograd::impl::set_gradient_edge(tensorOf(standIn), {std::move(next), 0});
  return true;
}

}  // namespace bide
