#include "tracer/script/op_script.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <absl/container/flat_hash_set.h>
#include <c10/util/ScopeExit.h>

#include "runtime/streams.h"
#include "tracer/record/tracer.h"
#include "tracer/script/weight_casts.h"

namespace bide {
namespace {

/// A region that keeps missing has an op that runs eagerly, or a cut. It is then looked up only now and again.
constexpr uint32_t kEagerMisses = 8;
constexpr uint32_t kMissesBetweenTries = 32;

c10::IValue argumentOf(const OpScript::Argument& argument, std::span<const at::Tensor> values) {
  using Kind = OpScript::Argument::Kind;
  if (argument.kind == Kind::Constant) return argument.constant;
  if (argument.kind == Kind::Tensor) return values[argument.values[0]];
  if (argument.kind == Kind::List) {
    c10::List<at::Tensor> list;
    list.reserve(argument.values.size());
    for (int value : argument.values) list.push_back(value == OpScript::kNone ? at::Tensor() : values[value]);
    return list;
  }
  c10::List<std::optional<at::Tensor>> list;
  for (int value : argument.values)
    list.push_back(value == OpScript::kNone ? std::nullopt : std::optional(values[value]));
  return list;
}

void takeResults(const OpScript::Step& step, torch::jit::Stack& stack, std::span<at::Tensor> values) {
  auto expected = step.results.begin();
  auto take = [&](at::Tensor tensor) {
    TORCH_CHECK(expected != step.results.end() && (tensor.defined() ? tensor.numel() : 0) == expected->elements,
                "the size of what ", step.op->operator_name(),
                " returns depends on values, which bide did not know: set BIDE_SKIP_PYTHON=never");
    if (expected->value != OpScript::kNone) values[expected->value] = std::move(tensor);
    ++expected;
  };
  for (c10::IValue& result : stack) {
    if (result.isTensor()) {
      take(std::move(result).toTensor());
      continue;
    }
    for (const c10::IValue& item : result.toListRef()) take(item.toTensor());
  }
  stack.clear();
}

}  // namespace

bool OpScript::Region::isWorthLookingUp() {
  uint32_t before = misses++;
  return number && (before < kEagerMisses || before % kMissesBetweenTries == 0);
}

/// The region's own numbers are what was added to the version of each input, and then the version of each output.
class OpScript::RegionCall {
 public:
  RegionCall(int64_t region, std::span<const int> inputs, std::span<const at::Tensor> values,
             std::vector<int64_t> numbers = {}, bool tracksGradients = false)
      : given_{.region = region,
               .numbers = std::move(numbers),
               .tracksGradients = tracksGradients,
               .isMovable = true,
               .keepsCuts = true} {
    given_.tensors.reserve(inputs.size());
    versions_.reserve(inputs.size());
    for (int value : inputs) versions_.push_back(versionOf(given_.tensors.emplace_back(values[value])));
  }
  RegionCall(const RegionCall&) = delete;
  RegionCall& operator=(const RegionCall&) = delete;
  ~RegionCall() {
    if (!hasMissed_) return;
    TracerLock lock;
    Tracer::get().finishRegion(given_, kept_ ? &*kept_ : nullptr);
  }

  /// Nothing if the ops have to be dispatched.
  std::optional<std::vector<at::Tensor>> replay() {
    std::optional<RegionCache::Outputs> outputs;
    {
      TracerLock lock;
      outputs = Tracer::get().replayRegion(given_);
    }
    hasMissed_ = !outputs;
    if (!outputs) return std::nullopt;
    auto number = outputs->numbers.begin();
    for (size_t i = 0; i < versions_.size(); ++i) raiseVersion(given_.tensors[i], versions_[i] + *number++);
    for (const at::Tensor& output : outputs->tensors) raiseVersion(output, *number++);
    return std::move(outputs->tensors);
  }

  /// Has the ops that were dispatched replayed from now on, unless they gave an input another history.
  void keep(std::vector<at::Tensor> outputs) {
    std::vector<int64_t> numbers;
    absl::flat_hash_set<const c10::StorageImpl*> storages;
    for (size_t i = 0; const at::Tensor& input : given_.tensors) {
      if (numbers.emplace_back(versionOf(input) - versions_[i++]) != 0 && input.grad_fn()) return;
      storages.insert(&storageOf(input));
    }
    for (const at::Tensor& output : outputs)
      numbers.push_back(!output.has_storage() || storages.contains(&storageOf(output)) ? 0 : versionOf(output));
    kept_ = {std::move(outputs), std::move(numbers)};
  }

 private:
  RegionCache::Inputs given_;
  std::vector<int64_t> versions_;
  bool hasMissed_ = false;
  std::optional<RegionCache::Outputs> kept_;
};

bool OpScript::dispatch(std::span<const Step> steps, std::span<at::Tensor> values) {
  const DispatchMode outer = DispatchMode::current();
  const DispatchMode* mode = &outer;
  auto restore = c10::make_scope_exit([&] { outer.apply(); });
  torch::jit::Stack stack;
  for (const Step& step : steps) {
    for (int value : step.releases) values[value].reset();
    if (!step.op) {
      at::autocast::clear_cache();
      continue;
    }
    if (*std::exchange(mode, &step.mode) != step.mode) step.mode.apply();
    for (const Argument& argument : step.arguments) stack.push_back(argumentOf(argument, values));
    step.op->callBoxed(stack);
    if (!step.answer) {
      takeResults(step, stack, values);
    } else if (torch::jit::pop(stack).toBool() != *step.answer) {
      return false;
    }
  }
  return true;
}

bool OpScript::dispatchUpToTail(std::span<at::Tensor> values) const {
  auto isAlone = [] {
    TracerLock lock;
    Tracer::get().noteThread();
    return !Tracer::get().isSharedByThreads();
  };
  std::optional<GeneratorPlace> before;
  if (drawsBeforeTailOn_) {
    // Other threads' draws would be taken back too. The tracer sees those on its own device.
    if (!mayDefer(drawsBeforeTailOn_->type()) || !isAlone()) return false;
    before.emplace(*drawsBeforeTailOn_);
  }
  if (dispatch(std::span(steps_).first(tail_), values)) return true;
  if (before && isAlone()) before->restore();
  return false;
}

std::vector<at::Tensor> OpScript::dispatchFrom(size_t step, std::span<at::Tensor> values) const {
  dispatch(std::span(steps_).subspan(step), values);
  std::vector<at::Tensor> outputs;
  outputs.reserve(outputs_.size());
  for (int value : outputs_) outputs.push_back(values[value]);
  return outputs;
}

std::vector<at::Tensor> OpScript::replayTail(std::span<at::Tensor> values) {
  if (!plain_.isWorthLookingUp()) return dispatchFrom(tail_, values);
  RegionCall call(plain_.number.value(), tailInputs_, values);
  if (std::optional<std::vector<at::Tensor>> outputs = call.replay()) {
    plain_.misses = 0;
    return std::move(*outputs);
  }
  std::vector<at::Tensor> outputs = dispatchFrom(tail_, values);
  call.keep(outputs);
  return outputs;
}

/// Only a call that ends the pass is kept, since later ops would need the history of its outputs.
std::vector<at::Tensor> OpScript::recomputeTail(std::span<at::Tensor> values, Recomputation& recomputation) {
  if (!recomputed_.isWorthLookingUp()) return dispatchFrom(tail_, values);
  RegionCall call(recomputed_.number.value(), tailInputs_, values, {recomputation.remaining});
  if (std::optional<std::vector<at::Tensor>> saved = call.replay()) {
    recomputed_.misses = 0;
    recomputation.replayed = std::move(*saved);
    return {};
  }
  try {
    return dispatchFrom(tail_, values);
  } catch (const std::exception&) {
    if (std::vector<at::Tensor> saved = recomputation.saved(); std::ssize(saved) == recomputation.remaining)
      call.keep(std::move(saved));
    throw;
  }
}

std::vector<at::Tensor> OpScript::replayWithHistory(std::span<at::Tensor> values, const Packing* packing) {
  dispatch(std::span(steps_).subspan(tail_, pooledTail_ - tail_), values);
  std::vector<at::Tensor> inputs;
  for (int value : pooledInputs_) inputs.push_back(values[value]);
  NodePool::Circumstances circumstances{currentStream(inputs[0].device()).id()};
  bool autocasts = DispatchMode::current().autocasts();
  for (const at::Tensor& input : inputs) circumstances.push_back(autocasts && weight_casts::isWeight(input) ? 1 : 0);

  auto [nodes, region] = nodePool_->take(circumstances);
  std::optional<RegionCall> call;
  if (nodes && AutogradNodes::castsAfresh(*nodes->structure(), inputs)) {
    call.emplace(region, pooledInputs_, values, std::vector<int64_t>(), /*tracksGradients=*/true);
    if (std::optional<std::vector<at::Tensor>> tensors = call->replay()) {
      nodes->attach(inputs, *tensors);
      nodePool_->follow(std::move(nodes), std::move(circumstances));
      nodePool_->noteUse();
      count(Metric::ReusedHistories);
      tensors->resize(outputs_.size());
      return std::move(*tensors);
    }
  }
  if (nodes) nodePool_->giveBack(std::move(nodes));

  if (packing != nullptr) packing->watch();
  uint64_t firstSequence = at::sequence_number::peek();
  std::vector<at::Tensor> outputs = dispatchFrom(pooledTail_, values);
  std::vector<at::Tensor> tensors = outputs;
  nodes = AutogradNodes::of(inputs, tensors, firstSequence, autocasts,
                            packing != nullptr ? packing->watched() : std::vector<AutogradNodes::Packed>());
  if (nodes && nodePool_->follow(std::move(nodes), std::move(circumstances)) == region && call)
    call->keep(std::move(tensors));
  return outputs;
}

std::vector<int> OpScript::inputsFrom(size_t first) const {
  std::vector<int> inputs;
  std::vector<bool> isKnown(values_);
  auto use = [&](int value) {
    if (value != kNone && !isKnown[value]) inputs.push_back(value);
    if (value != kNone) isKnown[value] = true;
  };
  for (const auto& constant : constants_) isKnown[constant.first] = true;
  for (const Step& step : std::span(steps_).subspan(first)) {
    for (const Argument& argument : step.arguments) std::ranges::for_each(argument.values, use);
    for (const Result& result : step.results) {
      if (result.value != kNone) isKnown[result.value] = true;
    }
  }
  std::ranges::for_each(outputs_, use);
  return inputs;
}

std::optional<std::vector<at::Tensor>> OpScript::replay(std::vector<at::Tensor> inputs, Recomputation* recomputation,
                                                        const Packing* packing) {
  std::vector<at::Tensor> values(values_);
  for (size_t i = 0; i < inputs.size(); ++i) values[inputs_[i].value] = std::move(inputs[i]);
  for (const auto& [value, tensor] : constants_) values[value] = tensor;
  if (tail_ != 0 && !dispatchUpToTail(values)) return std::nullopt;
  count(Metric::ReplayedCalls);
  if (nodePool_ && (packing != nullptr || !at::SavedTensorDefaultHooks::get_hooks()) && nodePool_->isWorthTrying())
    return replayWithHistory(values, packing);
  return recomputation != nullptr && !plain_.number ? recomputeTail(values, *recomputation) : replayTail(values);
}

}  // namespace bide
