#include "tracer/ops/call_key.h"

#include <bit>
#include <cfloat>

namespace bide {
namespace {

/// The magnitudes past which a number stops fitting some dtype. Signed integers go one further below zero.
constexpr std::array kLimits{127.0,
                             128.0,
                             255.0,
                             448.0,
                             32767.0,
                             32768.0,
                             57344.0,
                             65504.0,
                             65535.0,
                             0x1p31 - 1,
                             0x1p31,
                             0x1p32 - 1,
                             0x1.fffffffffffffp62,
                             0x1p63,
                             0x1p64,
                             0x1.fep127,
                             double{FLT_MAX}};

size_t firstLimitOf(c10::ScalarType dtype) {
  auto from = [](double limit) { return std::ranges::lower_bound(kLimits, limit) - kLimits.begin(); };
  switch (dtype) {
    case c10::kHalf: return from(65504);
    case c10::kInt: return from(0x1p31 - 1);
    case c10::kLong: return from(0x1p62);
    case c10::kBFloat16:
    case c10::kFloat:
    case c10::kDouble: return from(0x1p127);
    case c10::ScalarType::Undefined: return kLimits.size();
    default: return 0;
  }
}

}  // namespace

NumberRange NumberRange::of(double value, c10::ScalarType narrowest) {
  NumberRange range{.isInfinite = std::isinf(value), .isNan = std::isnan(value)};
  for (double limit : std::span(kLimits).subspan(firstLimitOf(narrowest)))
    range.limitsExceeded += std::abs(value) > limit ? 1 : 0;
  return range;
}

c10::ScalarType NumberRange::narrower(c10::ScalarType a, c10::ScalarType b) {
  return firstLimitOf(b) < firstLimitOf(a) ? b : a;
}

void NumberRange::merge(const NumberRange& other) {
  limitsExceeded = std::max(limitsExceeded, other.limitsExceeded);
  isInfinite |= other.isInfinite;
  isNan |= other.isNan;
  isNegative |= other.isNegative;
  isZeroDivisor |= other.isZeroDivisor;
}

/// One word of the structure. It says what follows it, so different calls never have the same words.
struct CallKey::Token {
  enum class Kind : uint8_t { None, Text, List, Constant, Wrapped, Size, RunTimeNumber, Operand, Device };

  Kind kind;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  Placeholder::Kind passedAs = Placeholder::Kind::Operand;
  uint8_t misalignment : 5 = 0;
  bool isConjugate : 1 = false;
  bool isInference : 1 = false;
  bool bumpsVersions : 1 = false;
  /// A length, a rank or a device's index.
  int32_t number = 0;
};

void CallKey::add(const Token& token) { structure_.push_back(std::bit_cast<int64_t>(token)); }

CallKey::CallKey(const OpInfo& op, const GlobalOpState& globalState)
    : structure_{std::bit_cast<int64_t>(&op), static_cast<int64_t>(globalState.bits())} {}

void CallKey::addNone() { add({Token::Kind::None}); }

void CallKey::addText(std::string_view text) {
  add({.kind = Token::Kind::Text, .number = static_cast<int32_t>(text.size())});
  structure_.append(text.begin(), text.end());
}

void CallKey::addList(size_t length) {
  add({.kind = Token::Kind::List, .number = static_cast<int32_t>(length)});
  structure_.reserve(structure_.size() + length);
}

void CallKey::addConstant(const c10::Scalar& number) {
  add({Token::Kind::Constant, number.type()});
  if (!number.isComplex()) return structure_.push_back(toWord(number));
  structure_.append({toWord(number.toComplexDouble().real()), toWord(number.toComplexDouble().imag())});
}

void CallKey::addWrappedConstant(const c10::Scalar& number) {
  add({Token::Kind::Wrapped});
  addConstant(number);
}

void CallKey::addSize(int64_t size) {
  add({Token::Kind::Size});
  sizeArguments_.push_back(size);
}

void CallKey::addRunTimeNumber(const Placeholder& placeholder) {
  add({Token::Kind::RunTimeNumber, placeholder.dtype, placeholder.kind});
}

void CallKey::addOperand(const c10::TensorImpl& tensor, int misalignment) {
  add({.kind = Token::Kind::Operand,
       .dtype = tensor.dtype().toScalarType(),
       .misalignment = static_cast<uint8_t>(misalignment),
       .isConjugate = tensor.is_conj(),
       .isInference = const_cast<c10::TensorImpl&>(tensor).is_inference(),
       .number = static_cast<int32_t>(tensor.dim())});
  for (int64_t size : tensor.sizes()) extents_.push_back(size);
  for (int64_t stride : tensor.strides()) extents_.push_back(stride);
}

void CallKey::addDevice(c10::DeviceIndex index, bool bumpsVersions) {
  add({.kind = Token::Kind::Device, .bumpsVersions = bumpsVersions, .number = index});
}

void CallKey::addNumberRange(int argument, const NumberRange& range) {
  numberRanges_.resize(argument + 1);
  numberRanges_.back().merge(range);
}

}  // namespace bide
