#include "tracer/ops/op_call.h"

#include <ATen/ops/_local_scalar_dense_native.h>

#include <ATen/detail/CUDAHooksInterface.h>
#include <bit>

#include "runtime/base/memory.h"

namespace bide {
namespace {

bool isSize(NumberUse use) { return use == NumberUse::Size || use == NumberUse::SizeAndRunTime; }

bool isConstant(NumberUse use, const c10::Scalar& number) {
  if (use == NumberUse::Constant || isSize(use) || number.isBoolean()) return true;
  double value = number.toDouble();
  if (use == NumberUse::ConstantIfOne) return value == 1;
  constexpr double kMaxRound = 8;
  return use == NumberUse::ConstantIfRound &&
         (std::isinf(value) || (std::abs(value) <= kMaxRound && std::fmod(value, 0.5) == 0));
}

bool isDense(c10::DispatchKeySet keys) {
  keys = keys - (c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::default_excluded_set);
  return keys == c10::DispatchKeySet(c10::DispatchKey::CPU) || keys == c10::DispatchKeySet(c10::DispatchKey::CUDA);
}

}  // namespace

bool isPlain(const at::Tensor& tensor) { return isDense(tensor.key_set()); }

bool isPinned(const at::Tensor& tensor) {
  return !tensor.unsafeGetTensorImpl()->is_wrapped_number() &&
         at::detail::getCUDAHooks().isPinnedPtr(tensor.storage().data());
}

OpCall::OpCall(const OpInfo& op, c10::ArrayRef<c10::IValue> arguments, c10::DeviceType scope, const EagerOp* model)
    : op(op),
      arguments(arguments),
      globalState(GlobalOpState::capture(op.library || op.alwaysFallsBack)),
      scope_(scope),
      model_(model),
      key_(op, globalState) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!add(arguments[i], static_cast<int>(i), Placeholder::kWhole)) return;
  }
  if (operands.empty() || mayFailByValue() || op.isOverriddenOn(scope)) return;
  if (op.takesLengths && !addLongestTarget()) return;
  addNumberRanges();
  // Foreach kernels bump version counters through nested ops, unless the caller has turned that off.
  key_.addDevice(device.index(), !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView));
  deferrable =
      (!op.random || device.is_cuda()) && !(op.clamps && std::ranges::any_of(key_.numberRanges(), &NumberRange::isNan));
}

bool OpCall::add(const c10::IValue& value, int argument, int item) {
  if (value.isTensor() && value.toTensor().defined()) return addTensor(value.toTensor(), argument, item);
  if (value.isNone() || value.isTensor() || value.isGenerator()) {
    key_.addNone();
  } else if (value.isInt() || value.isDouble() || value.isBool()) {
    addNumber(value.toScalar(), argument, item);
  } else if (value.isComplexDouble()) {
    key_.addConstant(value.toScalar());
  } else if (value.isString()) {
    key_.addText(value.toStringView());
  } else if (value.isList() && item == Placeholder::kWhole) {
    c10::ArrayRef<c10::IValue> items = value.toListRef();
    key_.addList(items.size());
    for (size_t i = 0; i < items.size(); ++i) {
      if (!add(items[i], argument, static_cast<int>(i))) return false;
    }
  } else {
    return false;
  }
  return !value.isGenerator() || value.toGenerator().device().type() == scope_;
}

bool OpCall::addTensor(const at::Tensor& tensor, int argument, int item) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  c10::ScalarType dtype = tensor.scalar_type();
  if (!isDense(impl.key_set().remove(c10::DispatchKey::Conjugate)) || !toCompilerType(dtype)) return false;
  if (impl.is_conj() && (op.arguments[argument].written || !c10::isComplexType(dtype))) return false;
  if (impl.is_wrapped_number() || (impl.device_type() != scope_ && impl.is_cpu() && impl.dim() == 0)) {
    if (op.arguments[argument].written || dtype == c10::kUInt64 || isPinned(tensor)) return false;
    c10::Scalar value = at::native::_local_scalar_dense_cpu(tensor);
    if (impl.is_wrapped_number() && (value.isBoolean() || value.isComplex())) {
      key_.addWrappedConstant(value);
      return true;
    }
    if (value.isComplex() || c10::isFloat8Type(dtype)) return false;
    addScalar({impl.is_wrapped_number() ? Placeholder::Kind::WrappedNumber : Placeholder::Kind::HostTensor, dtype,
               argument, item},
              toWord(value));
    return true;
  }
  if (impl.device_type() != scope_ || (!operands.empty() && impl.device() != device)) return false;
  device = impl.device();
  operands.push_back(&tensor);
  operandPlaceholders.push_back({Placeholder::Kind::Operand, dtype, argument, item, impl.is_conj()});
  // How many numbers a random kernel draws can depend on whether it may use vectors.
  constexpr int64_t kVectorBytes = 16;
  int64_t misalignment = op.random ? impl.storage_offset() * static_cast<int64_t>(impl.itemsize()) % kVectorBytes : 0;
  key_.addOperand(impl, static_cast<int>(misalignment));
  return true;
}

void OpCall::addNumber(const c10::Scalar& number, int argument, int item) {
  NumberUse use = op.arguments[argument].numbers;
  if (isSize(use) && number.isIntegral(/*includeBool=*/false)) {
    // The compiler can then tell that a range counts from zero.
    if (use == NumberUse::SizeAndRunTime && number.toLong() == 0) return key_.addConstant(number);
    key_.addSize(number.toLong());
    if (use == NumberUse::SizeAndRunTime)
      addScalar({Placeholder::Kind::Number, c10::kLong, argument, item}, number.toLong());
    return;
  }
  bool isOne = use != NumberUse::Constant && !isSize(use) && !number.isBoolean() && number.toDouble() == 1;
  if (!isConstant(use, number) || (isOne && keepsOneAtRunTime(number, argument, item))) {
    return addScalar({Placeholder::Kind::Number, number.type(), argument, item}, toWord(number));
  }
  hasConstantOne |= isOne;
  key_.addConstant(number);
}

bool OpCall::keepsOneAtRunTime(const c10::Scalar& one, int argument, int item) const {
  // Eager adds more widely in `index_add` if alpha is 1.
  if (op.indexes && c10::isReducedFloatingType(operandPlaceholders.front().dtype)) return false;
  // Defaults are integers, so a float has been given, and may be one that changes.
  if (one.isFloatingPoint() && op.arguments[argument].numbers == NumberUse::ConstantIfOne && !op.library) return true;
  return model_ != nullptr && std::ranges::any_of(model_->placeholders, [&](const Placeholder& placeholder) {
           return placeholder.argument == argument && placeholder.item == item;
         });
}

void OpCall::addScalar(const Placeholder& placeholder, int64_t word) {
  key_.addRunTimeNumber(placeholder);
  scalarPlaceholders.push_back(placeholder);
  scalars.push_back(word);
}

const c10::IValue& OpCall::argumentNamed(const char* name) const {
  return arguments[op.handle.schema().argumentIndexWithName(name).value()];
}

bool OpCall::addLongestTarget() {
  const at::Tensor& scores = argumentNamed("log_probs").toTensor();
  const at::Tensor& targets = argumentNamed("targets").toTensor();
  if (scores.dim() != 3 || targets.dim() < 1 || targets.dim() > 2) return false;
  for (const c10::IValue& length : argumentNamed("input_lengths").toListRef()) {
    if (length.toInt() < 0 || length.toInt() > scores.size(0)) return false;
  }
  int64_t longest = 0;
  int64_t total = 0;
  for (const c10::IValue& length : argumentNamed("target_lengths").toListRef()) {
    if (length.toInt() < 0 || length.toInt() > targets.size(-1)) return false;
    longest = std::max(longest, length.toInt());
    total += length.toInt();
  }
  key_.addSize(longest);
  return targets.dim() == 2 || total == targets.size(0);
}

bool OpCall::mayFailByValue() const {
  if (op.recurs) {
    // Scattered weights get a warning at each call. The batch sizes of packed sequences seldom come again.
    const c10::IValue& weights = argumentNamed("weight_buf");
    return !weights.isTensor() || !weights.toTensor().defined() || !argumentNamed("batch_sizes").toListRef().empty();
  }
  auto isInteger = [](const Placeholder& placeholder) { return !c10::isFloatingType(placeholder.dtype); };
  if (op.divides && device.is_cpu() && std::ranges::all_of(operandPlaceholders, isInteger)) {
    bool byTensor = std::ranges::any_of(operandPlaceholders,
                                        [](const Placeholder& placeholder) { return placeholder.argument == 1; });
    bool rounds = op.baseName != "div" || (arguments.size() > 2 && arguments[2].isString());
    if (byTensor && rounds) return true;
  }
  if (op.checksErrors && arguments[*op.checksErrors].toBool()) return true;
  // With no range, it takes that of the values.
  if (op.baseName == "histc") return arguments[2].toScalar().toDouble() >= arguments[3].toScalar().toDouble();
  // A mask among a list of indices selects as many elements as it has set, which is no matter if all get one value.
  if (op.scatters && std::ranges::count(operandPlaceholders, 1, &Placeholder::argument) == 1 &&
      arguments[2].isTensor() && arguments[2].toTensor().dim() == 0) {
    return false;
  }
  return op.indexes && std::ranges::any_of(operandPlaceholders, [](const Placeholder& placeholder) {
           return placeholder.item != Placeholder::kWhole &&
                  (placeholder.dtype == c10::kBool || placeholder.dtype == c10::kByte);
         });
}

void OpCall::addNumberRanges() {
  if (scalars.empty()) return;
  c10::ScalarType narrowest = c10::ScalarType::Undefined;
  bool hasIntegers = false;
  for (const Placeholder& placeholder : operandPlaceholders) {
    // Masks and indices do not receive numbers.
    if (placeholder.argument != 0 && (placeholder.dtype == c10::kBool || op.indexes)) continue;
    narrowest = NumberRange::narrower(narrowest, placeholder.dtype);
    hasIntegers |= !c10::isFloatingType(placeholder.dtype);
  }
  for (size_t i = 0; i < scalars.size(); ++i) {
    // Attention's backward gets its random seed like this.
    if (op.library && scalarPlaceholders[i].kind == Placeholder::Kind::HostTensor) continue;
    bool isFloat = c10::isFloatingType(scalarPlaceholders[i].dtype);
    double value = isFloat ? std::bit_cast<double>(scalars[i]) : static_cast<double>(scalars[i]);
    NumberRange range = NumberRange::of(value, narrowest);
    range.isNegative = hasIntegers && value < 0;
    range.isZeroDivisor = hasIntegers && op.divides && value == 0;
    key_.addNumberRange(scalarPlaceholders[i].argument, range);
  }
}

at::Generator OpCall::generator() const {
  if (op.generator && arguments[*op.generator].isGenerator()) return arguments[*op.generator].toGenerator();
  return at::globalContext().defaultGenerator(device);
}

}  // namespace bide
