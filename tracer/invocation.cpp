#include "tracer/invocation.h"

#include <ATen/ops/_local_scalar_dense_native.h>

#include <bit>
#include <cfloat>

#include "runtime/memory.h"

namespace bide {
namespace {

enum class Tag : uint8_t { None, Operand, Scalar, Bool, Int, Double, Size, Text, List, Device };

int64_t tagged(Tag tag, int64_t payload = 0) { return static_cast<int64_t>(tag) | (payload << 8); }

bool isSize(NumberUse use) { return use == NumberUse::Size || use == NumberUse::SizeAndRunTime; }

bool isConstant(NumberUse use, const c10::Scalar& number) {
  if (use == NumberUse::Constant || isSize(use) || number.isBoolean()) return true;
  double value = number.toDouble();
  if (use == NumberUse::ConstantIfOne) return value == 1;
  constexpr double kLargestRound = 8;
  return use == NumberUse::ConstantIfRound &&
         (std::isinf(value) || (std::abs(value) <= kLargestRound && std::fmod(value, 0.5) == 0));
}

/// The magnitudes at which a number stops fitting some dtype, if it is positive. Integers go one further below zero.
constexpr std::array kLimits{127.0,      255.0,          32767.0, 65504.0, 2147483647.0, 0x1.fffffffffffffp62,
                             0x1.fep127, double{FLT_MAX}};

size_t firstLimitOf(c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kHalf: return 3;
    case c10::kInt: return 4;
    case c10::kLong: return 5;
    case c10::kBFloat16:
    case c10::kFloat:
    case c10::kDouble: return 6;
    default: return 0;
  }
}

}  // namespace

bool isPlain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kIrrelevant =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::default_excluded_set;
  c10::DispatchKeySet keys = tensor.key_set() - kIrrelevant;
  return keys == c10::DispatchKeySet(c10::DispatchKey::CPU) || keys == c10::DispatchKeySet(c10::DispatchKey::CUDA);
}

Invocation::Invocation(const OpInfo& op, c10::ArrayRef<c10::IValue> arguments, c10::DeviceType scope)
    : op(op), arguments(arguments), ambient(Ambient::capture(op.library)), scope_(scope) {
  // Foreach kernels bump version counters through nested ops, unless the caller has turned that off.
  bool bumps = !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView);
  key_ = {0, reinterpret_cast<int64_t>(&op), static_cast<int64_t>(ambient.bits()), 0};
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!add(arguments[i], static_cast<int>(i), Hole::kWhole)) return;
  }
  if (operands.empty() || mayFailByValue()) return;
  key_[0] = classifyScalars();
  key_[3] = tagged(Tag::Device, (device.index() * 2) + int{bumps});
  deferrable = !op.random || device.is_cuda();
}

bool Invocation::add(const c10::IValue& value, int argument, int item) {
  if (value.isTensor() && value.toTensor().defined()) return addTensor(value.toTensor(), argument, item);
  if (value.isNone() || value.isTensor() || value.isGenerator()) {
    key_.push_back(tagged(Tag::None));
  } else if (value.isInt() || value.isDouble() || value.isBool()) {
    addNumber(value.toScalar(), argument, item);
  } else if (value.isString()) {
    key_.push_back(tagged(Tag::Text, std::ssize(value.toStringView())));
    key_.append(value.toStringView().begin(), value.toStringView().end());
  } else if (value.isList() && item == Hole::kWhole) {
    c10::ArrayRef<c10::IValue> items = value.toListRef();
    key_.push_back(tagged(Tag::List, std::ssize(items)));
    if (items.size() > operands.capacity()) key_.reserve(key_.size() + (5 * items.size()));
    for (size_t i = 0; i < items.size(); ++i) {
      if (!add(items[i], argument, static_cast<int>(i))) return false;
    }
  } else {
    return false;
  }
  return !value.isGenerator() || value.toGenerator().device().type() == scope_;
}

bool Invocation::addTensor(const at::Tensor& tensor, int argument, int item) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  c10::ScalarType dtype = tensor.scalar_type();
  if (!isPlain(tensor) || !toCompilerType(dtype)) return false;
  if (impl.is_wrapped_number() || (impl.device_type() != scope_ && impl.is_cpu() && impl.dim() == 0)) {
    if (op.arguments[argument].written || dtype == c10::kUInt64) return false;
    c10::Scalar value = at::native::_local_scalar_dense_cpu(tensor);
    if (impl.is_wrapped_number() && dtype == c10::kBool) {
      key_.push_back(tagged(Tag::Bool, value.toLong()));
      return true;
    }
    addScalar({impl.is_wrapped_number() ? Hole::Kind::WrappedNumber : Hole::Kind::HostTensor, dtype, argument, item},
              toWord(value));
    return true;
  }
  if (impl.device_type() != scope_ || (!operands.empty() && impl.device() != device)) return false;
  device = impl.device();
  operands.push_back(&tensor);
  operandHoles.push_back({Hole::Kind::Operand, dtype, argument, item});
  // How many numbers a random kernel draws can depend on whether it may use vectors.
  constexpr int64_t kVectorBytes = 16;
  int64_t misalignment = op.random ? impl.storage_offset() * static_cast<int64_t>(impl.itemsize()) % kVectorBytes : 0;
  key_.push_back(tagged(Tag::Operand, static_cast<int64_t>(dtype) | (misalignment << 8) |
                                          (int64_t{impl.is_inference()} << 16) | (impl.dim() << 24)));
  for (int64_t size : impl.sizes()) key_.push_back(size);
  for (int64_t stride : impl.strides()) key_.push_back(stride);
  return true;
}

void Invocation::addNumber(const c10::Scalar& number, int argument, int item) {
  NumberUse use = op.arguments[argument].numbers;
  if (isSize(use) && number.isIntegral(/*includeBool=*/false)) {
    key_.append({tagged(Tag::Size), number.toLong()});
    if (use == NumberUse::SizeAndRunTime) addScalar({Hole::Kind::Number, c10::kLong, argument, item}, number.toLong());
    return;
  }
  if (!isConstant(use, number)) {
    return addScalar({Hole::Kind::Number, number.type(), argument, item}, toWord(number));
  }
  key_.push_back(tagged(number.isFloatingPoint() ? Tag::Double : Tag::Int, int64_t{number.isBoolean()}));
  key_.push_back(toWord(number));
}

void Invocation::addScalar(const Hole& hole, int64_t word) {
  key_.push_back(tagged(Tag::Scalar, static_cast<int64_t>(hole.dtype) | (static_cast<int64_t>(hole.kind) << 8)));
  scalarHoles.push_back(hole);
  scalars.push_back(word);
}

bool Invocation::mayFailByValue() const {
  auto isInteger = [](const Hole& hole) { return !c10::isFloatingType(hole.dtype); };
  if (op.divides && device.is_cpu() && std::ranges::all_of(operandHoles, isInteger)) {
    bool byTensor = std::ranges::any_of(operandHoles, [](const Hole& hole) { return hole.argument == 1; });
    bool rounds = op.family != "div" || (arguments.size() > 2 && arguments[2].isString());
    if (byTensor && rounds) return true;
  }
  // With no range, it takes that of the values. Only the CUDA kernel has a rule.
  if (op.family == "histc")
    return device.is_cpu() || arguments[2].toScalar().toDouble() >= arguments[3].toScalar().toDouble();
  // A mask among a list of indices selects as many elements as it has set, which is no matter if all get one value.
  if (op.scatters && std::ranges::count(operandHoles, 1, &Hole::argument) == 1 && arguments[2].isTensor() &&
      arguments[2].toTensor().dim() == 0) {
    return false;
  }
  return op.indexes && std::ranges::any_of(operandHoles, [](const Hole& hole) {
           return hole.item != Hole::kWhole && (hole.dtype == c10::kBool || hole.dtype == c10::kByte);
         });
}

int64_t Invocation::classifyScalars() const {
  if (scalars.empty()) return 0;
  size_t firstLimit = kLimits.size();
  bool hasIntegers = false;
  for (const Hole& hole : operandHoles) {
    // Masks and indices do not receive numbers.
    if (hole.argument != 0 && (hole.dtype == c10::kBool || op.indexes)) continue;
    firstLimit = std::min(firstLimit, firstLimitOf(hole.dtype));
    hasIntegers |= !c10::isFloatingType(hole.dtype);
  }
  uint64_t classes = 0;
  for (size_t i = 0; i < scalars.size(); ++i) {
    bool isFloat = c10::isFloatingType(scalarHoles[i].dtype);
    double value = isFloat ? std::bit_cast<double>(scalars[i]) : static_cast<double>(scalars[i]);
    // Attention's backward gets its random seed like this.
    if (op.library && scalarHoles[i].kind == Hole::Kind::HostTensor) continue;
    uint64_t bits = 0;
    for (size_t limit = firstLimit; limit < kLimits.size(); ++limit) {
      bits |= uint64_t{std::abs(value) > kLimits[limit]} << limit;
      if (value < 0) bits |= uint64_t{-value == kLimits[limit] + 1} << 11;
    }
    bits |= uint64_t{!std::isfinite(value)} << 8;
    if (hasIntegers) bits |= (uint64_t{value < 0} << 9) | (uint64_t{op.divides && value == 0} << 10);
    classes |= std::rotl(bits, 12 * scalarHoles[i].argument);
  }
  return static_cast<int64_t>(classes);
}

std::vector<int64_t> Invocation::keyWithoutSizes(std::vector<int64_t>& sizeArguments) const {
  constexpr size_t kUntagged = 3;
  std::vector<int64_t> kept(key_.begin(), key_.begin() + kUntagged);
  for (const int64_t* word = key_.begin() + kUntagged; word != key_.end();) {
    auto tag = static_cast<Tag>(*word & 0xFF);
    int64_t payload = *word >> 8;
    int64_t constants = tag == Tag::Text ? payload : int64_t{tag == Tag::Int || tag == Tag::Double};
    kept.insert(kept.end(), word, word + 1 + constants);
    word += 1 + constants;
    if (tag == Tag::Size) sizeArguments.push_back(*word++);
    if (tag == Tag::Operand) word += 2 * (payload >> 24);
  }
  return kept;
}

at::Generator Invocation::generator() const {
  if (op.generator && arguments[*op.generator].isGenerator()) return arguments[*op.generator].toGenerator();
  return at::globalContext().defaultGenerator(device);
}

}  // namespace bide
