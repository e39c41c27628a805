#include "tracer/script/op_observer.h"

#include <ATen/SavedTensorHooks.h>
#include <absl/strings/match.h>
#include <torch/csrc/autograd/variable.h>

#include "runtime/base/private_access.h"
#include "tracer/record/tracer.h"

namespace bide {

// Without NDEBUG, `inputs()` checks a flag that PyTorch's own build does not set.
BIDE_EXPOSE_MEMBER(inputsOf, at::RecordFunction, inputs_);

namespace {

/// A graph is no longer than this either.
constexpr size_t kMaxSteps = 16384;
/// Fewer ops are dispatched as fast as their nodes are used again.
constexpr size_t kMinPooledSteps = 4;
/// The ops before a test are dispatched one by one. With more, the modules inside had better be replayed as regions.
constexpr size_t kMaxOpsBeforeTest = 128;

thread_local OpObserver* observer = nullptr;

c10::ArrayRef<const c10::IValue> argumentsOf(const at::RecordFunction& call) {
  return inputsOf(const_cast<at::RecordFunction&>(call));
}

bool hasMask(const c10::IValue& indices) {
  return std::ranges::any_of(indices.toListRef(), [](const c10::IValue& index) {
    if (!index.isTensor() || !index.toTensor().defined()) return false;
    return index.toTensor().scalar_type() == c10::kBool || index.toTensor().scalar_type() == c10::kByte;
  });
}

/// Python could look at such a size, and take another way.
bool hasSizeFromValues(const c10::OperatorHandle& op, c10::ArrayRef<const c10::IValue> arguments) {
  const std::string& name = op.operator_name().name;
  if (name == "aten::index") return hasMask(arguments[1]);
  if (name == "aten::one_hot") return arguments[1].toInt() < 0;
  if (name == "aten::repeat_interleave" && !arguments.back().isNone()) return false;
  return op.hasTag(at::Tag::dynamic_output_shape) || readsHostMemory(op);
}

bool returnsOnlyTensors(const c10::OperatorHandle& op) {
  return std::ranges::all_of(op.schema().returns(), [](const c10::Argument& result) {
    return *result.type() == *c10::TensorType::get() || *result.type() == *c10::ListType::ofTensors();
  });
}

bool tellsTruth(const c10::OperatorHandle& op, c10::ArrayRef<const c10::IValue> arguments) {
  const std::string& name = op.operator_name().name;
  return name == "aten::is_nonzero" || name == "aten::equal" ||
         (name == "aten::item" && arguments[0].toTensor().scalar_type() == c10::kBool);
}

/// Whether it would matter that the op ran twice. A composite's own ops are asked in turn.
bool hasEffect(const c10::OperatorHandle& op) {
  if (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) return false;
  // Batch norms write their running statistics without saying so.
  return op.hasTag(at::Tag::nondeterministic_seeded) || absl::StrContains(op.operator_name().name, "batch_norm");
}

bool isPlainConstant(const c10::IValue& value) {
  if (value.isList()) return std::ranges::all_of(value.toListRef(), isPlainConstant);
  return value.isNone() || value.isInt() || value.isDouble() || value.isComplexDouble() || value.isBool() ||
         value.isString() || value.isDevice();
}

/// PyTorch makes these of Python's numbers, with no op.
bool isNumber(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.dim() == 0 && tensor.has_storage() && tensor.storage().use_count() == 1 &&
         !tensor.requires_grad() && tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() == nullptr;
}

/// A factory's `requires_grad=True` is not an argument of its op.
bool wasMadeLeaf(const at::Tensor& tensor) {
  const torch::autograd::AutogradMeta* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta != nullptr && meta->requires_grad_;
}

/// A region's outputs have no bases. Autograd would need one for a later write, if another tensor can see that.
bool hasViewOfLiveBase(std::span<const at::Tensor> outputs,
                       const absl::flat_hash_set<const c10::StorageImpl*>& reachable) {
  absl::flat_hash_map<const c10::StorageImpl*, int> users;
  for (const at::Tensor& output : outputs) ++users[&storageOf(output)];
  return std::ranges::any_of(outputs, [&](const at::Tensor& output) {
    return output.is_view() && (users[&storageOf(output)] > 1 || reachable.contains(&storageOf(output)));
  });
}

}  // namespace

OpObserver::OpObserver(std::optional<std::span<const at::Tensor>> reachable, bool mayAsk)
    : mayAsk_(mayAsk),
      callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(onBegin, onEnd)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}))) {
  observer = this;
  if (!at::isRecordFunctionEnabled()) noteObstacle("is made where ops cannot be observed");
  if (!reachable) return;
  script_ = std::make_unique<OpScript>();
  for (size_t i = 0; const at::Tensor& tensor : *reachable)
    known_.try_emplace(tensor.unsafeGetTensorImpl(), Known{.tensor = Weak(tensor.getIntrusivePtr()), .position = i++});
}

OpObserver::~OpObserver() {
  at::removeCallback(callback_);
  observer = nullptr;
}

OpObserver* OpObserver::current() { return observer; }

void OpObserver::noteObstacle(std::string reason) {
  if (!obstacle_) obstacle_ = {std::move(reason), frontend().currentLine()};
}

void OpObserver::noteCastsDropped() {
  if (script_) addStep(std::nullopt);
}

std::unique_ptr<at::ObserverContext> OpObserver::onBegin(const at::RecordFunction& call) {
  if (observer == nullptr || !call.operator_name()) return nullptr;
  if (!observer->obstacle_ && threadMode() == ThreadMode::Record) observer->attempt(&OpObserver::begin, call);
  ++observer->depth_;
  return nullptr;
}

void OpObserver::onEnd(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  if (observer == nullptr || !call.operator_name()) return;
  if (--observer->depth_ == 0 && !observer->obstacle_ && threadMode() == ThreadMode::Record)
    observer->attempt(&OpObserver::end, call);
}

/// PyTorch would swallow the exception, and the script would lack an op.
void OpObserver::attempt(void (OpObserver::*part)(const at::RecordFunction&), const at::RecordFunction& call) {
  try {
    (this->*part)(call);
  } catch (const std::exception&) {
    noteObstacle(std::string("calls ") + call.name() + ", which cannot be observed");
  }
}

void OpObserver::begin(const at::RecordFunction& call) {
  c10::OperatorHandle op = c10::Dispatcher::singleton().findOp(call.operator_name().value()).value();
  const std::string& name = op.operator_name().name;
  if (hasSizeFromValues(op, argumentsOf(call))) return noteObstacle("calls " + name + ", whose size depends on values");
  if (depth_ == 0)
    inDropoutOn_ = name == "aten::dropout" ? std::optional(argumentsOf(call)[0].toTensor().device()) : std::nullopt;
  // A dropout does nothing but move its device's generator on, which can be taken back.
  if (hasEffect(op) && inDropoutOn_ && hasDrawnOn_.value_or(*inDropoutOn_) == inDropoutOn_) {
    hasDrawnOn_ = inDropoutOn_;
  } else {
    hasHadEffect_ |= hasEffect(op) || (depth_ == 0 && op.schema().is_mutable());
  }
  if (depth_ > 0) return;
  hasHadEffect_ |= ++ops_ > kMaxOpsBeforeTest && (hasHistory_ || hasDrawnOn_);
  if (!name.starts_with("aten::")) return noteObstacle("calls " + name + ", which is not one of PyTorch's own ops");
  // If a replay gets another answer, the call starts again with its Python.
  isAsking_ = mayAsk_ && !hasHadEffect_ && tellsTruth(op, argumentsOf(call));
  if (!isAsking_ && !returnsOnlyTensors(op)) return noteObstacle("reads a value, with " + name);
  if (name == "aten::lift_fresh") {
    // Its data have been written with no op. A number that no op has made is kept as it is.
    const at::Tensor& made = argumentsOf(call)[0].toTensor();
    if (made.numel() != 0 && (!isNumber(made) || known_.contains(made.unsafeGetTensorImpl())))
      return noteObstacle("makes a tensor of Python's data");
  }
  if (!script_) return;
  OpScript::Step& step = addStep(op);
  if (step.mode.isInference != outerMode_.isInference) noteObstacle("switches inference mode");
  for (const c10::IValue& value : argumentsOf(call)) {
    step.arguments.push_back(argumentOf(value));
    if (step.mode.autocasts() && step.mode != outerMode_)
      castsAsOutside_ &= std::ranges::none_of(tensorsIn(value), &at::Tensor::requires_grad);
  }
}

void OpObserver::end(const at::RecordFunction& call) {
  if (std::uncaught_exceptions() > exceptions_) return noteObstacle("has an op that raised an exception");
  for (const c10::IValue& result : call.outputs()) {
    if (!result.isTensor() || !result.toTensor().defined() || !result.toTensor().requires_grad() ||
        !c10::GradMode::is_enabled())
      continue;
    hasHistory_ = true;
    // A history that nothing holds goes away, but hooks may have seen what it has saved.
    hasHadEffect_ |= at::SavedTensorDefaultHooks::get_hooks().has_value();
  }
  if (!script_) return;
  if (isAsking_) {
    script_->steps_.back().answer = call.outputs()[0].toBool();
    script_->tail_ = script_->steps_.size();
    script_->drawsBeforeTailOn_ = hasDrawnOn_;
    if (script_->pooledTail_ != 0) script_->pooledTail_ = script_->tail_;
    return;
  }
  for (const c10::IValue& result : call.outputs()) {
    if (result.isTensor()) {
      addResult(result.toTensor());
      continue;
    }
    for (const c10::IValue& item : result.toListRef()) addResult(item.toTensor());
  }
}

OpScript::Step& OpObserver::addStep(std::optional<c10::OperatorHandle> op) {
  if (script_->steps_.size() == kMaxSteps) noteObstacle("has more than " + std::to_string(kMaxSteps) + " ops");
  OpScript::Step& step = script_->steps_.emplace_back(OpScript::Step{std::move(op), DispatchMode::current()});
  std::erase_if(alive_, [&](const std::pair<int, Weak>& value) {
    bool isDead = value.second.expired();
    if (isDead) step.releases.push_back(value.first);
    return isDead;
  });
  return step;
}

OpScript::Argument OpObserver::argumentOf(const c10::IValue& value) {
  using Kind = OpScript::Argument::Kind;
  if (value.isTensor() && value.toTensor().defined()) return {Kind::Tensor, {}, {valueOf(value.toTensor())}};
  if (!value.isTensorList() && !value.isOptionalTensorList()) {
    if (!value.isTensor() && !isPlainConstant(value)) noteObstacle("passes a " + value.tagKind() + " to an op");
    return {Kind::Constant, value};
  }
  OpScript::Argument list{value.isTensorList() ? Kind::List : Kind::OptionalList};
  for (const c10::IValue& item : value.toListRef())
    list.values.push_back(item.isTensor() && item.toTensor().defined() ? valueOf(item.toTensor()) : OpScript::kNone);
  return list;
}

int OpObserver::addValue(const at::Tensor& tensor) {
  // `torch.tensor([], device=...)` starts on the host.
  if (tensor.numel() == 0) return script_->values_++;
  spansDevices_ |= device_.value_or(tensor.device()) != tensor.device();
  device_ = tensor.device();
  return script_->values_++;
}

int OpObserver::valueOf(const at::Tensor& tensor) {
  auto [entry, isNew] = known_.try_emplace(tensor.unsafeGetTensorImpl(), Known{Weak(tensor.getIntrusivePtr())});
  Known& known = entry->second;
  if (isNew) {
    if (!isNumber(tensor)) noteObstacle("uses a tensor that no op has made, as `.data` is");
    known.value = script_->values_++;
    script_->constants_.emplace_back(known.value, tensor);
  } else if (known.value == OpScript::kNone) {
    known.value = addValue(tensor);
    script_->inputs_.push_back({known.position.value(), known.value});
    inputStorages_.insert(&storageOf(tensor));
    usesWeights_ |= tensor.requires_grad();
  } else if (!known.position && wasMadeLeaf(tensor)) {
    noteObstacle("makes a tensor that requires a gradient");
  }
  return known.value;
}

void OpObserver::addResult(const at::Tensor& tensor) {
  std::vector<OpScript::Result>& results = script_->steps_.back().results;
  if (!tensor.defined()) return results.push_back({OpScript::kNone, 0});
  if (tensor.layout() != c10::kStrided || tensor.is_nested()) return noteObstacle("makes a sparse or nested tensor");
  makesGradients_ |= tensor.requires_grad() && script_->steps_.back().mode.tracksGradients;
  auto [entry, isNew] = known_.try_emplace(tensor.unsafeGetTensorImpl(), Known{Weak(tensor.getIntrusivePtr())});
  if (isNew) {
    entry->second.value = addValue(tensor);
    alive_.emplace_back(entry->second.value, entry->second.tensor);
    if (script_->pooledTail_ == 0 && tensor.requires_grad() && !tensor.is_view())
      script_->pooledTail_ = script_->steps_.size();
  }
  results.push_back({valueOf(tensor), tensor.numel()});
}

bool OpObserver::fitsRegion(size_t first, std::span<const int> inputs) const {
  if (spansDevices_ || inputs.empty()) return false;
  return std::ranges::none_of(std::span(script_->steps_).subspan(first), [&](const OpScript::Step& step) {
    // as_strided may name an offset.
    if (!step.op || step.op->operator_name().name.starts_with("aten::as_strided")) return true;
    // `torch.tensor([])` ends with `detach_`.
    bool detachesOwn = step.op->operator_name().name == "aten::detach_" &&
                       std::ranges::count(inputs, step.arguments[0].values[0]) == 0;
    return step.op->hasTag(at::Tag::inplace_view) && !detachesOwn;
  });
}

bool OpObserver::onlyAddsNodes() const {
  // Autocast keeps its casts of weights.
  return !makesGradients_ && std::ranges::none_of(script_->steps_, [&](const OpScript::Step& step) {
    return usesWeights_ && step.mode.autocasts();
  });
}

bool OpObserver::canPoolNodes() const {
  size_t first = script_->pooledTail_;
  return first != 0 && script_->steps_.size() >= first + kMinPooledSteps && castsAsOutside_;
}

std::unique_ptr<OpScript> OpObserver::finish(std::span<const at::Tensor> outputs) {
  if (obstacle_ || !script_) return nullptr;
  if (DispatchMode::current() != outerMode_) noteObstacle("leaves grad mode or autocast changed");
  for (const at::Tensor& output : outputs) {
    script_->outputs_.push_back(valueOf(output));
    makesGradients_ |= output.requires_grad();
  }
  if (obstacle_) return nullptr;
  script_->tailInputs_ = script_->inputsFrom(script_->tail_);
  if (!fitsRegion(0, script_->tailInputs_)) return std::move(script_);
  script_->recomputed_.number = newScriptRegion();
  if (onlyAddsNodes() && !hasViewOfLiveBase(outputs, inputStorages_)) script_->plain_.number = newScriptRegion();
  if (canPoolNodes()) {
    script_->pooledInputs_ = script_->inputsFrom(script_->pooledTail_);
    if (fitsRegion(script_->pooledTail_, script_->pooledInputs_)) script_->nodePool_ = std::make_shared<NodePool>();
  }
  return std::move(script_);
}

}  // namespace bide
