#include "tracer/autograd/backward_replay.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <absl/container/flat_hash_set.h>
#include <absl/hash/hash.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "runtime/base/private_access.h"
#include "tracer/autograd/checkpoints.h"
#include "tracer/record/tracer.h"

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

thread_local const BackwardGraph::NodePointer* running = nullptr;

struct Version {
  /// What the version of a tensor that stands in the same place counts from.
  int64_t baseFor(const at::Tensor& later) const { return later.unsafeGetTensorImpl() == tensor ? number : 0; }

  const c10::TensorImpl* tensor;
  int64_t number;
};

std::vector<Version> versionsOf(const std::vector<BackwardReplay::GradSlot>& slots) {
  std::vector<Version> versions;
  versions.reserve(slots.size());
  for (const BackwardReplay::GradSlot& slot : slots) {
    std::unique_lock lock = slot.lock();
    versions.push_back({slot.tensor->unsafeGetTensorImpl(), slot.tensor->defined() ? versionOf(*slot.tensor) : 0});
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

/// In the engine's order.
variable_list callPreHooks(Node& node, variable_list inputs) {
  for (const auto& hook : node.tensor_pre_hooks()) inputs = (*hook)(inputs);
  for (const auto& [output, hook] : node.retains_grad_hooks()) inputs = (*hook)(inputs);
  for (const auto& hook : node.pre_hooks()) inputs = (*hook)(inputs);
  return inputs;
}

/// Another thread's pass may have given the leaf a gradient meanwhile.
void deliver(at::Tensor gradient, const BackwardReplay::GradSlot& slot) {
  std::unique_lock lock = slot.lock();
  if (slot.leaf == nullptr || !slot.tensor->defined() || slot.tensor->is_same(gradient)) {
    *slot.tensor = std::move(gradient);
    return;
  }
  lock.unlock();
  (*slot.leaf)({std::move(gradient)});
}

/// As the tracer does, it takes a number on the host by value.
bool addInput(at::Tensor tensor, c10::Device device, RegionCache::Inputs& inputs) {
  if (!isPlain(tensor)) return false;
  bool isWrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
  if (!isWrapped && tensor.device() == device) {
    inputs.numbers.push_back(0);
    inputs.tensors.push_back(std::move(tensor));
    return true;
  }
  if (!tensor.is_cpu() || tensor.dim() != 0 || tensor.is_complex() || tensor.scalar_type() == c10::kUInt64 ||
      isPinned(tensor))
    return false;
  inputs.numbers.insert(inputs.numbers.end(), {isWrapped ? 1 : 2, toWord(at::native::_local_scalar_dense_cpu(tensor))});
  return true;
}

}  // namespace

BackwardGraph::NodePointer BackwardReplay::runningNode() { return running != nullptr ? *running : nullptr; }

std::unique_lock<std::mutex> BackwardReplay::GradSlot::lock() const {
  return leaf != nullptr ? std::unique_lock(mutexOf(*leaf)) : std::unique_lock<std::mutex>();
}

std::shared_ptr<BackwardReplay> BackwardReplay::of(torch::autograd::Edge root, c10::Stream stream,
                                                   std::span<const BackwardGraph::NodePointer> wanted) {
  auto pass = std::make_shared<BackwardReplay>();
  pass->root_ = std::move(root);
  pass->device_ = stream.device();
  std::optional<BackwardGraph> graph = BackwardGraph::of(pass->root_, stream, wanted);
  if (!graph) return nullptr;
  pass->graph_ = std::move(*graph);
  pass->gradients_.resize(pass->graph_.gradients);
  TracerLock lock;
  std::shared_ptr<BackwardHistory> history =
      Tracer::get().backwardHistories().find(std::move(pass->graph_.structure), pass->graph_.tasks.size());
  for (size_t i = 0; i < history->tasks.size(); ++i)
    pass->isApart_.push_back(history->tasks[i].isApart || pass->graph_.tasks[i].runsUsersCode);
  pass->hasPackedTensors_ = history->hasPackedTensors;
  if (history->notePass()) pass->history_ = std::move(history);
  return pass;
}

BackwardReplay::Segment BackwardReplay::survey(size_t begin, size_t end) {
  Segment segment{begin, end};
  std::span<const BackwardGraph::Task> tasks = std::span(graph_.tasks).subspan(begin, end - begin);
  int firstLater = graph_.firstGradientAt(end);
  std::vector<int> later;
  if (end < graph_.tasks.size()) {
    for (const BackwardGraph::Task& task : tasks)
      std::ranges::copy_if(graph_.targetsOf(task), std::back_inserter(later), [&](int at) { return at >= firstLater; });
    std::ranges::sort(later);
    later.erase(std::ranges::unique(later).begin(), later.end());
  }
  auto note = [&](int number) {
    if (!gradients_[number].defined()) return;
    segment.incoming.push_back(gradients_[number]);
    segment.incomingNumbers.push_back(number);
  };
  for (int number = graph_.firstGradientAt(begin); number < firstLater; ++number) note(number);
  for (int number : later) {
    note(number);
    segment.results.push_back({&gradients_[number]});
  }
  for (const BackwardGraph::Task& task : tasks) {
    if (!task.isLeaf) continue;
    auto& leaf = static_cast<torch::autograd::AccumulateGrad&>(task.node());
    segment.results.push_back({&leaf.variable.mutable_grad(), &leaf});
  }
  return segment;
}

/// By way of the interface with which PyTorch's compiled autograd tells one backward pass from another.
std::optional<RegionCache::Inputs> BackwardReplay::inputsOf(Segment& segment) {
  using namespace torch::dynamo::autograd;
  AutogradCompilerCall saved(SizeInput::STATIC);
  NodeCall current(0, *graph_.tasks[segment.begin].pointer);
  CompiledNodeArgs arguments(saved, current);
  RegionCache::Inputs inputs{.region = history_->firstRegion + static_cast<int64_t>(segment.begin),
                             .numbers = {static_cast<int64_t>(segment.end)},
                             .isMovable = true};
  size_t bytes = 0;
  size_t sizes = 0;
  size_t tensors = 0;
  // Adds what has been collected since the last time, and returns a hash of it.
  auto addCollected = [&]() -> std::optional<size_t> {
    size_t numbers = inputs.numbers.size();
    for (; sizes < saved.all_size_inputs.size(); ++sizes) inputs.numbers.push_back(saved.all_size_inputs[sizes].value);
    for (; tensors < saved.tensor_args.inputs.size(); ++tensors) {
      if (!addInput(saved.tensor_args.inputs[tensors], device_, inputs)) return std::nullopt;
    }
    size_t first = std::exchange(bytes, keyLength(arguments));
    return absl::HashOf(absl::MakeConstSpan(arguments.key().key + first, bytes - first),
                        absl::MakeConstSpan(inputs.numbers).subspan(numbers));
  };
  arguments.collect(segment.incomingNumbers);
  arguments.collect(segment.incoming);
  arguments.collect(at::autocast::get_autocast_dtype(device_.type()));
  // An RNN's node then works on a copy of what it has saved.
  arguments.collect(torch::autograd::get_current_graph_task_keep_graph());
  if (!addCollected()) return std::nullopt;
  try {
    for (size_t task = segment.begin; task < segment.end; ++task) {
      current.node = *graph_.tasks[task].pointer;
      // Its holder may be waiting for the GIL, which this thread has.
      std::unique_lock lock(mutexOf(*current.node), std::defer_lock);
      if (graph_.tasks[task].isLeaf && !lock.try_lock()) return std::nullopt;
      current.node->compiled_args(arguments);
      hasPackedTensors_ |= !saved.hooks.empty();
      std::optional<size_t> hash = addCollected();
      if (!hash || !saved.hooks.empty()) return std::nullopt;
      segment.hashes.push_back(*hash);
    }
  } catch (const std::exception&) {
    // If it matters that a tensor has been changed or freed, the node says so when it runs.
    return std::nullopt;
  }
  inputs.numbers.push_back(static_cast<int64_t>(bytes));
  size_t numbers = inputs.numbers.size();
  inputs.numbers.resize(numbers + 1 + (bytes / sizeof(int64_t)));
  std::memcpy(&inputs.numbers[numbers], arguments.key().key, bytes);
  return inputs;
}

void BackwardReplay::runNode(const BackwardGraph::Task& task) {
  Node& node = task.node();
  bool isUsers = task.runsUsersCode || hasHooks(node);
  hasRunUsersCode_ |= isUsers;
  auto restore = c10::make_scope_exit(
      [before = std::exchange(runsBackwardNodes(), !isUsers), outer = std::exchange(running, task.pointer)] {
        runsBackwardNodes() = before;
        running = outer;
      });
  // The user's code may leave another stream current.
  c10::OptionalStreamGuard stream(isUsers ? node.stream() : std::nullopt);
  bool releases = !torch::autograd::get_current_graph_task_keep_graph();
  auto first = std::make_move_iterator(gradients_.begin() + task.firstGradient);
  variable_list inputs = callPreHooks(node, variable_list(first, first + node.num_inputs()));
  if (releases) node.will_release_variables();
  bool hasPostHooks = !node.post_hooks().empty();
  variable_list outputs = hasPostHooks ? node(variable_list(inputs)) : node(std::exchange(inputs, {}));
  torch::autograd::validate_outputs(node.next_edges(), outputs, [&](const std::string& fault) {
    return "Function " + node.name() + " returned an " + fault;
  });
  for (const auto& hook : node.post_hooks()) outputs = (*hook)(outputs, inputs);
  inputs.clear();
  if (releases) node.release_variables();
  for (size_t output = 0; output < outputs.size(); ++output) {
    int target = graph_.targetsOf(task)[output];
    if (target != BackwardGraph::kNowhere && outputs[output].defined())
      accumulate(gradients_[target], std::move(outputs[output]), *node.next_edge(output).function);
  }
}

void BackwardReplay::runNodes(const Segment& segment) {
  for (size_t task = segment.begin; task < segment.end; ++task) runNode(graph_.tasks[task]);
}

void BackwardReplay::capture(const Segment& segment, const RegionCache::Inputs& inputs) {
  std::optional<RegionCache::Outputs> outputs;
  // The tracer's position after each task.
  std::vector<int64_t> ends;
  auto finish = c10::make_scope_exit([&] {
    TracerLock lock;
    for (int64_t stray : Tracer::get().finishRegion(inputs, outputs ? &*outputs : nullptr))
      history_->noteInterruption(segment.begin + (std::ranges::upper_bound(ends, stray) - ends.begin()));
  });
  std::vector<Version> before = versionsOf(segment.results);
  int64_t interruptions = 0;
  {
    TracerLock lock;
    history_->noteMiss(segment.begin, segment.hashes);
    interruptions = Tracer::get().interruptions();
  }
  for (size_t task = segment.begin; task < segment.end; ++task) {
    runNode(graph_.tasks[task]);
    TracerLock lock;
    Tracer& tracer = Tracer::get();
    ends.push_back(tracer.position());
    if (std::exchange(interruptions, tracer.interruptions()) != tracer.interruptions() && !tracer.isSharedByThreads())
      history_->noteInterruption(task);
  }
  absl::flat_hash_set<const c10::StorageImpl*> given;
  for (const at::Tensor& input : inputs.tensors) given.insert(&storageOf(input));
  outputs.emplace();
  for (size_t i = 0; i < before.size(); ++i) {
    std::unique_lock lock = segment.results[i].lock();
    const at::Tensor& result = *segment.results[i].tensor;
    outputs->numbers.push_back(kUndefined);
    if (!result.defined()) continue;
    bool isViewOfInput =
        result.unsafeGetTensorImpl() != before[i].tensor && result.has_storage() && given.contains(&storageOf(result));
    outputs->numbers.back() = isViewOfInput ? 0 : versionOf(result) - before[i].baseFor(result);
    outputs->tensors.push_back(result);
  }
}

void BackwardReplay::accept(const Segment& segment, RegionCache::Outputs outputs) {
  std::vector<Version> before = versionsOf(segment.results);
  auto made = outputs.tensors.begin();
  for (size_t i = 0; i < before.size(); ++i) {
    if (outputs.numbers[i] == kUndefined) continue;
    at::Tensor& result = *made++;
    raiseVersion(result, before[i].baseFor(result) + outputs.numbers[i]);
    deliver(std::move(result), segment.results[i]);
  }
  std::fill(gradients_.begin() + graph_.firstGradientAt(segment.begin),
            gradients_.begin() + graph_.firstGradientAt(segment.end), at::Tensor());
  if (!torch::autograd::get_current_graph_task_keep_graph()) {
    for (size_t task = segment.begin; task < segment.end; ++task) graph_.tasks[task].node().release_variables();
  }
  replayedTasks_ += segment.end - segment.begin;
}

void BackwardReplay::take(size_t begin, size_t end) {
  hasRunUsersCode_ |= begin != 0;
  for (size_t stop = begin; begin < end;) {
    stop = std::max(stop, begin);
    while (stop < end && !isApart_[stop]) ++stop;
    size_t next = stop;
    if (history_ && hasPackedTensors_ && !torch::autograd::get_current_graph_task_keep_graph()) {
      next = begin + unpackFirstCheckpoint(std::span(graph_.tasks).subspan(begin, stop - begin));
      hasRunUsersCode_ = true;
    }
    if (next > begin) {
      takeSegment(std::exchange(begin, next), next);
      continue;
    }
    runNode(graph_.tasks[begin++]);
    // In a segment, these could not take over the gradients that have just come.
    for (; begin < end && graph_.tasks[begin].isLeaf; ++begin) {
      gradients_[graph_.tasks[begin].firstGradient] = handOver(begin);
      runNode(graph_.tasks[begin]);
    }
  }
}

void BackwardReplay::takeSegment(size_t begin, size_t end) {
  // Holding the incoming gradients keeps autograd from reusing them, which a replay could not know to be safe.
  Segment segment = survey(begin, end);
  std::optional<RegionCache::Inputs> inputs;
  bool gotHooks =
      hasRunUsersCode_ && std::ranges::any_of(std::span(graph_.tasks).subspan(begin, end - begin),
                                              [](const BackwardGraph::Task& task) { return hasHooks(task.node()); });
  // PyTorch counts references to the hooks of saved tensors without taking the GIL.
  if (history_ && !gotHooks) frontend().exclusively([&] { inputs = inputsOf(segment); });
  std::optional<RegionCache::Outputs> outputs;
  if (history_) {
    TracerLock lock;
    history_->hasPackedTensors = hasPackedTensors_;
    if (inputs) outputs = Tracer::get().replayRegion(*inputs);
    history_->balance += (outputs ? 1 : -1) * static_cast<int64_t>(end - begin);
  }
  if (!inputs) return runNodes(segment);
  outputs ? accept(segment, std::move(*outputs)) : capture(segment, *inputs);
}

at::Tensor BackwardReplay::handOver(size_t task) {
  at::Tensor gradient = std::move(gradients_[graph_.tasks[task].firstGradient]);
  // A leaf copies a gradient that is a base of another, which it knows by the references. A replay's results have no
  // bases, so this is the reference instead.
  bool isShared =
      replayedTasks_ != 0 && gradient.defined() && gradient.has_storage() && gradient.storage().use_count() > 1;
  handedOver_ = isShared ? gradient : at::Tensor();
  return gradient;
}

}  // namespace bide
