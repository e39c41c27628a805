#include "tracer/script/op_script.h"

#include <ATen/autocast_mode.h>
#include <absl/container/flat_hash_set.h>
#include <c10/util/ScopeExit.h>

#include "tracer/record/tracer.h"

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

std::vector<int64_t> versionsOf(std::span<const at::Tensor> tensors) {
  std::vector<int64_t> versions;
  versions.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) versions.push_back(versionOf(tensor));
  return versions;
}

void raiseVersion(const at::Tensor& tensor, int64_t version) {
  while (versionOf(tensor) < version) tensor.unsafeGetTensorImpl()->bump_version();
}

}  // namespace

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

std::vector<at::Tensor> OpScript::dispatchTail(std::span<at::Tensor> values) const {
  dispatch(std::span(steps_).subspan(tail_), values);
  std::vector<at::Tensor> outputs;
  outputs.reserve(outputs_.size());
  for (int value : outputs_) outputs.push_back(values[value]);
  return outputs;
}

/// The region's numbers are what was added to the version of each input, and then the version of each output.
std::vector<at::Tensor> OpScript::replayTail(std::span<at::Tensor> values) {
  uint32_t misses = regionMisses_++;
  if (!region_ || (misses >= kEagerMisses && misses % kMissesBetweenTries != 0)) return dispatchTail(values);
  RegionCache::Inputs given{.region = *region_, .isMovable = true, .keepsCuts = true};
  given.tensors.reserve(tailInputs_.size());
  for (int value : tailInputs_) given.tensors.push_back(values[value]);
  std::vector<int64_t> versions = versionsOf(given.tensors);
  std::optional<RegionCache::Outputs> outputs;
  {
    TracerLock lock;
    outputs = Tracer::get().replayRegion(given);
  }
  if (outputs) {
    regionMisses_ = 0;
    auto number = outputs->numbers.begin();
    for (size_t i = 0; i < versions.size(); ++i) raiseVersion(given.tensors[i], versions[i] + *number++);
    for (const at::Tensor& output : outputs->tensors) raiseVersion(output, *number++);
    return std::move(outputs->tensors);
  }
  auto finish = c10::make_scope_exit([&] {
    TracerLock lock;
    Tracer::get().finishRegion(given, outputs ? &*outputs : nullptr);
  });
  outputs = {.tensors = dispatchTail(values)};
  absl::flat_hash_set<const c10::StorageImpl*> storages;
  for (size_t i = 0; i < versions.size(); ++i) {
    outputs->numbers.push_back(versionOf(given.tensors[i]) - versions[i]);
    storages.insert(&storageOf(given.tensors[i]));
  }
  for (const at::Tensor& output : outputs->tensors)
    outputs->numbers.push_back(storages.contains(&storageOf(output)) ? 0 : versionOf(output));
  return outputs->tensors;
}

void OpScript::findTailInputs() {
  std::vector<bool> isKnown(values_);
  auto use = [&](int value) {
    if (value != kNone && !isKnown[value]) tailInputs_.push_back(value);
    if (value != kNone) isKnown[value] = true;
  };
  for (const auto& constant : constants_) isKnown[constant.first] = true;
  for (const Step& step : std::span(steps_).subspan(tail_)) {
    for (const Argument& argument : step.arguments) std::ranges::for_each(argument.values, use);
    for (const Result& result : step.results) {
      if (result.value != kNone) isKnown[result.value] = true;
    }
  }
  std::ranges::for_each(outputs_, use);
}

std::optional<std::vector<at::Tensor>> OpScript::replay(std::vector<at::Tensor> inputs) {
  std::vector<at::Tensor> values(values_);
  for (size_t i = 0; i < inputs.size(); ++i) values[inputs_[i].value] = std::move(inputs[i]);
  for (const auto& [value, tensor] : constants_) values[value] = tensor;
  if (tail_ != 0 && !dispatch(std::span(steps_).first(tail_), values)) return std::nullopt;
  count(Metric::ReplayedCalls);
  return replayTail(values);
}

}  // namespace bide
