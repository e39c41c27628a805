#include "tracer/autograd/backward_graph.h"

#include <absl/container/flat_hash_map.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <queue>

namespace bide {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::CopyBackwards;
using torch::autograd::CopySlices;
using torch::autograd::Edge;
using torch::autograd::InputMetadata;
using torch::autograd::Node;

/// A replay is never cut, so it must be shorter than the longest graph.
constexpr size_t kMaxNodes = 16384;

/// Each hook ends a region, so DDP's wait until this many are due: about a block of a transformer. Near the end there
/// is less work left to hide their collectives behind, so no more than a share of those to come wait.
constexpr size_t kMaxWaitingLeaves = 8;
constexpr size_t kWaitingShareDivisor = 4;

enum class NodeKind : uint8_t { Foreign, Formula, Leaf, Slices };

NodeKind kindOf(const Node& node) {
  thread_local absl::flat_hash_map<const std::type_info*, NodeKind> kinds;
  const std::type_info& type = typeid(node);
  auto [entry, isNew] = kinds.try_emplace(&type, NodeKind::Foreign);
  if (!isNew) return entry->second;
  if (type == typeid(CopyBackwards) || c10::demangle(type.name()).starts_with("torch::autograd::generated::"))
    entry->second = NodeKind::Formula;
  if (type == typeid(AccumulateGrad)) entry->second = NodeKind::Leaf;
  if (type == typeid(CopySlices)) entry->second = NodeKind::Slices;
  return entry->second;
}

/// Whether its only hook is that of DistributedDataParallel's reducer, which touches nothing that a formula uses.
bool onlyReduces(Node& leaf) {
  if (leaf.post_hooks().size() != 1 || !leaf.tensor_pre_hooks().empty() || !leaf.pre_hooks().empty() ||
      leaf.tensor_post_acc_grad_hooks() != nullptr)
    return false;
  const torch::autograd::FunctionPostHook& hook = *leaf.post_hooks().front();
  return typeid(hook) == typeid(torch::autograd::utils::LambdaPostHook);
}

bool describe(const InputMetadata& input, c10::Stream stream, std::vector<int64_t>& words) {
  if (input.was_default_constructed()) {
    words.push_back(-1);
    return true;
  }
  if (input.stream() != stream || input.layout() != c10::kStrided || input.is_tensor_subclass() ||
      input.is_nested_tensor()) {
    return false;
  }
  c10::SymIntArrayRef sizes = input.shape_as_dim_vector();
  auto gradientType = static_cast<int64_t>(input.grad_dtype().value_or(c10::ScalarType::Undefined));
  words.push_back((std::ssize(sizes) << 16) | (gradientType << 8) | static_cast<int64_t>(input.dtype().toScalarType()));
  for (const c10::SymInt& size : sizes) {
    if (size.is_heap_allocated()) return false;
    words.push_back(size.as_int_unchecked());
  }
  return true;
}

/// Numbers the nodes as it finds them.
class Explorer {
 public:
  explicit Explorer(c10::Stream stream) : stream_(stream) {}

  std::optional<BackwardGraph> explore(const Edge& root, std::span<const BackwardGraph::NodePointer> wanted) {
    numberOf(root);
    graph_.structure.push_back(root.input_nr);
    for (size_t i = 0; i < found_.size(); ++i) {
      if (i == kMaxNodes || !visit(i)) return std::nullopt;
    }
    if (found_[0].task.isLeaf) return std::nullopt;
    if (!wanted.empty() && !keepOnly(wanted)) return std::nullopt;
    order(/*leavesLast=*/!wanted.empty());
    return std::move(graph_);
  }

 private:
  struct Found {
    BackwardGraph::Task task;
    uint64_t sequence = 0;
    int inputs = 0;
    int outputs = 0;
    int waitsFor = 0;
  };
  struct Link {
    int node;
    int input;
  };

  int numberOf(const Edge& edge) {
    auto [entry, isNew] = numbers_.try_emplace(edge.function.get(), static_cast<int>(found_.size()));
    if (isNew) {
      found_.push_back({.task = {.pointer = &edge.function}});
      __builtin_prefetch(edge.function.get());
    }
    return entry->second;
  }

  bool describeKind(Node& node, BackwardGraph::Task& task) {
    NodeKind kind = kindOf(node);
    task.isLeaf = kind == NodeKind::Leaf;
    task.runsUsersCode |= kind == NodeKind::Foreign || hasHooks(node);
    graph_.structure.insert(graph_.structure.end(),
                            {reinterpret_cast<int64_t>(&typeid(node)), int64_t{task.runsUsersCode}});
    if (task.isLeaf) return static_cast<AccumulateGrad&>(node).variable.is_leaf();
    if (kind != NodeKind::Slices) return true;
    Node* inner = static_cast<CopySlices&>(node).fn.get();
    return inner != nullptr && describeKind(*inner, task);
  }

  bool visit(size_t number) {
    Found& found = found_[number];
    Node& node = found.task.node();
    if (!describeKind(node, found.task)) return false;
    found.sequence = node.sequence_nr();
    found.inputs = static_cast<int>(node.num_inputs());
    found.outputs = static_cast<int>(node.num_outputs());
    found.task.firstTarget = static_cast<int>(links_.size());
    graph_.structure.push_back((int64_t{found.inputs} << 32) | found.outputs);
    for (int i = 0; i < found.inputs; ++i) {
      if (!describe(node.input_metadata(i), stream_, graph_.structure)) return false;
    }
    for (const Edge& edge : node.next_edges()) {
      links_.push_back({edge.is_valid() ? numberOf(edge) : BackwardGraph::kNowhere, static_cast<int>(edge.input_nr)});
      if (edge.is_valid()) ++found_[links_.back().node].waitsFor;
    }
    return true;
  }

  std::span<Link> linksOf(const Found& found) {
    return std::span(links_).subspan(found.task.firstTarget, found.outputs);
  }

  /// Cuts the links that lead to none of the leaves. False if no link is left.
  bool keepOnly(std::span<const BackwardGraph::NodePointer> leaves) {
    std::vector<std::vector<int>> sources(found_.size());
    for (int node = 0; node < std::ssize(found_); ++node) {
      for (Link link : linksOf(found_[node])) {
        if (link.node != BackwardGraph::kNowhere) sources[link.node].push_back(node);
      }
    }
    std::vector<int> unvisited;
    for (const BackwardGraph::NodePointer& leaf : leaves) {
      if (auto entry = numbers_.find(leaf.get()); entry != numbers_.end()) unvisited.push_back(entry->second);
    }
    std::vector<bool> isNeeded(found_.size());
    while (!unvisited.empty()) {
      int node = unvisited.back();
      unvisited.pop_back();
      if (!isNeeded[node]) unvisited.insert(unvisited.end(), sources[node].begin(), sources[node].end());
      isNeeded[node] = true;
    }
    for (Link& link : links_) {
      if (link.node != BackwardGraph::kNowhere && !isNeeded[link.node]) link.node = BackwardGraph::kNowhere;
    }
    graph_.structure.push_back(BackwardGraph::kNowhere);
    return isNeeded[0];
  }

  void addTask(int node) {
    Found& found = found_[node];
    graph_.structure.push_back(node);
    found.task.firstGradient = graph_.gradients;
    graph_.gradients += found.inputs;
    graph_.tasks.push_back(found.task);
  }

  /// The engine's queue is such a heap too, so even leaves, which tie, come in its order. Other ranks may rely on that.
  void order(bool leavesLast) {
    auto rankOf = [&](int node) { return std::pair(!(leavesLast && found_[node].task.isLeaf), found_[node].sequence); };
    auto isLater = [&](int a, int b) { return rankOf(a) < rankOf(b); };
    std::priority_queue<int, std::vector<int>, decltype(isLater)> ready(isLater);
    graph_.tasks.reserve(found_.size());
    auto reduces = [](const Found& found) { return found.task.isLeaf && onlyReduces(found.task.node()); };
    auto toCome = static_cast<size_t>(std::ranges::count_if(found_, reduces));
    std::vector<int> waiting;
    auto release = [&] {
      for (int leaf : waiting) addTask(leaf);
      waiting.clear();
    };
    for (ready.push(0); !ready.empty();) {
      int node = ready.top();
      ready.pop();
      if (toCome != 0 && reduces(found_[node])) {
        waiting.push_back(node);
        if (waiting.size() >= std::min(kMaxWaitingLeaves, --toCome / kWaitingShareDivisor)) release();
        continue;
      }
      if (found_[node].task.runsUsersCode) release();
      addTask(node);
      for (Link link : linksOf(found_[node])) {
        if (link.node != BackwardGraph::kNowhere && --found_[link.node].waitsFor == 0) ready.push(link.node);
      }
    }
    release();
    graph_.targets.reserve(links_.size());
    for (auto [node, input] : links_)
      graph_.targets.push_back(node == BackwardGraph::kNowhere ? node : found_[node].task.firstGradient + input);
    graph_.structure.insert(graph_.structure.end(), graph_.targets.begin(), graph_.targets.end());
  }

  c10::Stream stream_;
  BackwardGraph graph_;
  std::vector<Found> found_;
  std::vector<Link> links_;
  absl::flat_hash_map<const Node*, int> numbers_;
};

}  // namespace

bool isFormula(const Node& node) { return kindOf(node) == NodeKind::Formula; }

bool hasHooks(Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.pre_hooks().empty() || !node.post_hooks().empty() ||
         !node.retains_grad_hooks().empty() || node.tensor_post_acc_grad_hooks() != nullptr;
}

std::optional<BackwardGraph> BackwardGraph::of(const Edge& root, c10::Stream stream,
                                               std::span<const NodePointer> wanted) {
  return Explorer(stream).explore(root, wanted);
}

}  // namespace bide
