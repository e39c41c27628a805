#include "tracer/autograd/backward_replay.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <absl/container/flat_hash_set.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "tracer/record/tracer.h"
#include "tracer/support/private_access.h"

namespace bide {

using torch::dynamo::autograd::CompiledNodeArgs;

// `key()` has only 16 bits for the length.
BIDE_EXPOSE_MEMBER(keyLength, CompiledNodeArgs, _specialization_key_size);
BIDE_EXPOSE_MEMBER(mutexOf, torch::autograd::Node, mutex_);

namespace {

using torch::autograd::Node;
using torch::autograd::variable_list;

/// Among a region's numbers, for a result that is undefined. The others have what was added to their versions.
constexpr int64_t kUndefined = -1;

struct Version {
  /// What the version of a tensor that stands in the same place counts from.
  int64_t baseFor(const at::Tensor& later) const { return later.unsafeGetTensorImpl() == tensor ? number : 0; }

  const c10::TensorImpl* tensor;
  int64_t number;
};

std::vector<Version> versionsOf(const std::vector<BackwardPass::Place>& places) {
  std::vector<Version> versions;
  versions.reserve(places.size());
  for (const BackwardPass::Place& place : places) {
    std::unique_lock lock = place.lock();
    versions.push_back({place.tensor->unsafeGetTensorImpl(), place.tensor->defined() ? versionOf(*place.tensor) : 0});
  }
  return versions;
}

void accumulate(at::Tensor& sum, at::Tensor addend, Node& consumer) {
  if (!sum.defined()) {
    sum = std::move(addend);
    return;
  }
  torch::autograd::InputBuffer buffer(1);
  for (at::Tensor* part : {&sum, &addend})
    buffer.add(0, std::move(*part), consumer.stream(), consumer.stream(), &consumer);
  sum = std::move(buffer.buffer[0]);
}

/// Another thread's pass may have given the leaf a gradient meanwhile.
void deliver(at::Tensor gradient, const BackwardPass::Place& place) {
  std::unique_lock lock = place.lock();
  if (place.leaf == nullptr || !place.tensor->defined() || place.tensor->is_same(gradient)) {
    *place.tensor = std::move(gradient);
    return;
  }
  lock.unlock();
  (*place.leaf)({std::move(gradient)});
}

/// As the tracer does, it takes a number on the host by value.
bool addInput(at::Tensor tensor, c10::Device device, Regions::Inputs& inputs) {
  if (!isPlain(tensor)) return false;
  bool isWrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
  if (!isWrapped && tensor.device() == device) {
    inputs.numbers.push_back(0);
    inputs.tensors.push_back(std::move(tensor));
    return true;
  }
  if (!tensor.is_cpu() || tensor.dim() != 0 || tensor.is_complex() || tensor.scalar_type() == c10::kUInt64)
    return false;
  inputs.numbers.insert(inputs.numbers.end(), {isWrapped ? 1 : 2, toWord(at::native::_local_scalar_dense_cpu(tensor))});
  return true;
}

}  // namespace

std::unique_lock<std::mutex> BackwardPass::Place::lock() const {
  return leaf != nullptr ? std::unique_lock(mutexOf(*leaf)) : std::unique_lock<std::mutex>();
}

std::shared_ptr<BackwardPass> BackwardPass::of(torch::autograd::Edge root, c10::Stream stream) {
  auto pass = std::make_shared<BackwardPass>();
  pass->root_ = std::move(root);
  pass->device_ = stream.device();
  std::optional<BackwardGraph> graph = BackwardGraph::of(pass->root_, stream);
  if (!graph) return nullptr;
  pass->graph_ = std::move(*graph);
  pass->gradients_.resize(pass->graph_.gradients);
  TracerLock lock;
  std::shared_ptr<BackwardHistory> history =
      Tracer::get().backwardHistories().find(std::move(pass->graph_.structure), pass->graph_.steps.size());
  if (history->notePass()) pass->history_ = std::move(history);
  return pass;
}

BackwardPass::Stretch BackwardPass::survey(size_t begin, size_t end) {
  Stretch stretch{begin, end};
  std::span<const BackwardGraph::Step> steps = std::span(graph_.steps).subspan(begin, end - begin);
  int firstLater = graph_.firstGradientAt(end);
  std::vector<int> later;
  if (end < graph_.steps.size()) {
    for (const BackwardGraph::Step& step : steps)
      std::ranges::copy_if(graph_.targetsOf(step), std::back_inserter(later), [&](int at) { return at >= firstLater; });
    std::ranges::sort(later);
    later.erase(std::ranges::unique(later).begin(), later.end());
  }
  auto note = [&](int number) {
    if (!gradients_[number].defined()) return;
    stretch.incoming.push_back(gradients_[number]);
    stretch.incomingNumbers.push_back(number);
  };
  for (int number = graph_.firstGradientAt(begin); number < firstLater; ++number) note(number);
  for (int number : later) {
    note(number);
    stretch.results.push_back({&gradients_[number]});
  }
  for (const BackwardGraph::Step& step : steps) {
    if (!step.isLeaf) continue;
    auto& leaf = static_cast<torch::autograd::AccumulateGrad&>(step.node());
    stretch.results.push_back({&leaf.variable.mutable_grad(), &leaf});
  }
  return stretch;
}

/// By way of the interface with which PyTorch's compiled autograd tells one backward pass from another.
std::optional<Regions::Inputs> BackwardPass::inputsOf(const Stretch& stretch) const {
  using namespace torch::dynamo::autograd;
  AutogradCompilerCall saved(SizeInput::STATIC);
  NodeCall current(0, {});
  CompiledNodeArgs arguments(saved, current);
  arguments.collect(stretch.incomingNumbers);
  arguments.collect(stretch.incoming);
  arguments.collect(at::autocast::get_autocast_dtype(device_.type()));
  try {
    for (size_t step = stretch.begin; step < stretch.end; ++step) {
      current.node = *graph_.steps[step].pointer;
      // Its holder may be waiting for the GIL, which this thread has.
      std::unique_lock lock(mutexOf(*current.node), std::defer_lock);
      if (graph_.steps[step].isLeaf && !lock.try_lock()) return std::nullopt;
      current.node->compiled_args(arguments);
      // A saved tensor has a hook, which is the user's code.
      if (!saved.hooks.empty()) return std::nullopt;
    }
  } catch (const std::exception&) {
    // If it matters that a tensor has been changed or freed, the node says so when it runs.
    return std::nullopt;
  }
  size_t bytes = keyLength(arguments);
  Regions::Inputs inputs{.region = history_->firstRegion + static_cast<int64_t>(stretch.begin), .isMovable = true};
  inputs.numbers.resize(2 + (bytes / sizeof(int64_t)));
  inputs.numbers[0] = static_cast<int64_t>(bytes);
  std::memcpy(&inputs.numbers[1], arguments.key().key, bytes);
  for (const SizeInput& size : saved.all_size_inputs) inputs.numbers.push_back(size.value);
  inputs.tensors.reserve(saved.tensor_args.inputs.size());
  for (at::Tensor& tensor : saved.tensor_args.inputs) {
    if (!addInput(std::move(tensor), device_, inputs)) return std::nullopt;
  }
  return inputs;
}

void BackwardPass::runNodes(const Stretch& stretch) {
  auto restore =
      c10::make_scope_exit([before = std::exchange(runsBackwardNodes(), true)] { runsBackwardNodes() = before; });
  bool releases = !torch::autograd::get_current_graph_task_keep_graph();
  for (size_t i = stretch.begin; i < stretch.end; ++i) {
    const BackwardGraph::Step& step = graph_.steps[i];
    Node& node = step.node();
    auto first = std::make_move_iterator(gradients_.begin() + step.firstGradient);
    if (releases) node.will_release_variables();
    variable_list outputs = node(variable_list(first, first + node.num_inputs()));
    torch::autograd::validate_outputs(node.next_edges(), outputs, [&](const std::string& fault) {
      return "Function " + node.name() + " returned an " + fault;
    });
    if (releases) node.release_variables();
    for (size_t output = 0; output < outputs.size(); ++output) {
      int target = graph_.targetsOf(step)[output];
      if (target != BackwardGraph::kNowhere && outputs[output].defined())
        accumulate(gradients_[target], std::move(outputs[output]), *node.next_edge(output).function);
    }
  }
}

void BackwardPass::capture(const Stretch& stretch, const Regions::Inputs& inputs) {
  std::optional<Regions::Outputs> outputs;
  auto finish = c10::make_scope_exit([&] {
    TracerLock lock;
    Tracer::get().finishRegion(inputs, outputs ? &*outputs : nullptr);
  });
  std::vector<Version> before = versionsOf(stretch.results);
  runNodes(stretch);
  absl::flat_hash_set<const c10::StorageImpl*> given;
  for (const at::Tensor& input : inputs.tensors) given.insert(&storageOf(input));
  outputs.emplace();
  for (size_t i = 0; i < before.size(); ++i) {
    std::unique_lock lock = stretch.results[i].lock();
    const at::Tensor& result = *stretch.results[i].tensor;
    outputs->numbers.push_back(kUndefined);
    if (!result.defined()) continue;
    bool isViewOfInput =
        result.unsafeGetTensorImpl() != before[i].tensor && result.has_storage() && given.contains(&storageOf(result));
    outputs->numbers.back() = isViewOfInput ? 0 : versionOf(result) - before[i].baseFor(result);
    outputs->tensors.push_back(result);
  }
}

void BackwardPass::accept(const Stretch& stretch, Regions::Outputs outputs) {
  std::vector<Version> before = versionsOf(stretch.results);
  auto made = outputs.tensors.begin();
  for (size_t i = 0; i < before.size(); ++i) {
    if (outputs.numbers[i] == kUndefined) continue;
    at::Tensor& result = *made++;
    // Results may share a counter.
    while (!result.is_inference() && versionOf(result) < before[i].baseFor(result) + outputs.numbers[i])
      result.unsafeGetTensorImpl()->bump_version();
    deliver(std::move(result), stretch.results[i]);
  }
  std::fill(gradients_.begin() + graph_.firstGradientAt(stretch.begin),
            gradients_.begin() + graph_.firstGradientAt(stretch.end), at::Tensor());
  if (!torch::autograd::get_current_graph_task_keep_graph()) {
    for (size_t step = stretch.begin; step < stretch.end; ++step) graph_.steps[step].node().release_variables();
  }
  replayedSteps_ += stretch.end - stretch.begin;
  if (replayedSteps_ * 2 < graph_.steps.size()) return;
  TracerLock lock;
  history_->attempts = 0;
}

void BackwardPass::take(size_t begin, size_t end) {
  if (begin == end) return;
  // Holding the incoming gradients keeps autograd from reusing them, which a replay could not know to be safe.
  Stretch stretch = survey(begin, end);
  std::optional<Regions::Inputs> inputs;
  // PyTorch counts references to the hooks of saved tensors without taking the GIL.
  if (history_) language().exclusively([&] { inputs = inputsOf(stretch); });
  if (!inputs) return runNodes(stretch);
  std::optional<Regions::Outputs> outputs;
  {
    TracerLock lock;
    outputs = Tracer::get().replayRegion(*inputs);
  }
  outputs ? accept(stretch, std::move(*outputs)) : capture(stretch, *inputs);
}

at::Tensor BackwardPass::handOver(size_t step) {
  at::Tensor gradient = std::move(gradients_[graph_.steps[step].firstGradient]);
  // A leaf copies a gradient that is a base of another, which it knows by the references. A replay's results have no
  // bases, so this is the reference instead.
  bool isShared =
      replayedSteps_ != 0 && gradient.defined() && gradient.has_storage() && gradient.storage().use_count() > 1;
  handedOver_ = isShared ? gradient : at::Tensor();
  return gradient;
}

}  // namespace bide
