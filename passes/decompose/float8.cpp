// Conversions of the 8-bit floats, in integer arithmetic that rounds as PyTorch's does.
#include "passes/decompose/tensor.h"

using namespace mlir;

namespace bide::decompose {
namespace {

constexpr int kFloatFraction = 23;
constexpr int kFloatBias = 127;
constexpr int kNan = 0x7F;

struct Format {
  explicit Format(Type dtype) : hasInfinity(isa<Float8E5M2Type>(dtype)) {}

  bool hasInfinity;
  int fraction = hasInfinity ? 2 : 3;
  int bias = hasInfinity ? 15 : 7;
  /// The code after that of the largest number.
  int overflow = hasInfinity ? 0x7C : kNan;
  /// How many more bits of fraction a float32 has.
  int shift = kFloatFraction - fraction;
  /// The distance between subnormal numbers.
  double step = std::ldexp(1, 1 - bias - fraction);
};

}  // namespace

Tensor fromFloat8(const Tensor& x) {
  Format format(x.dtype());
  ImplicitLocOpBuilder& builder = x.builder();
  Tensor bits = x.bitcast(builder.getI8Type()).to(builder.getI32Type());
  Tensor code = bits & bits.constant(kNan);
  Tensor normal =
      ((code * (1 << format.shift)) + ((kFloatBias - format.bias) << kFloatFraction)).bitcast(builder.getF32Type());
  Tensor magnitude = where(code < (1 << format.fraction), code.to(normal.dtype()) * format.step, normal);
  magnitude = where(code >= format.overflow, std::numeric_limits<double>::quiet_NaN(), magnitude);
  if (format.hasInfinity) magnitude = where(equal(code, format.overflow), kInfinity, magnitude);
  return where(bits < 0, -magnitude, magnitude);
}

Tensor toFloat8(const Tensor& x, Type dtype) {
  Format format(dtype);
  Type i32 = x.builder().getI32Type();
  auto shifted = [&](const Tensor& bits) { return apply<arith::ShRUIOp>(bits, bits.constant(format.shift)); };
  Tensor magnitude = abs(x);
  Tensor bits = magnitude.bitcast(i32);
  Tensor half = (shifted(bits) & bits.constant(1)) + ((1 << (format.shift - 1)) - 1);
  Tensor normal = shifted(bits + half) - ((kFloatBias - format.bias) << format.fraction);
  // The addition rounds to a whole number of steps, which is left in the low bits.
  Tensor carrier = x.constant(std::ldexp(format.step, kFloatFraction));
  Tensor subnormal = (magnitude + carrier).bitcast(i32) - carrier.bitcast(i32);
  Tensor code =
      where(magnitude < std::ldexp(format.step, format.fraction), subnormal, minimum(normal, format.overflow));
  code = where(isNan(x), kNan, code);
  return where(x.bitcast(i32) < 0, code + (kNan + 1), code).to(x.builder().getI8Type()).bitcast(dtype);
}

}  // namespace bide::decompose
