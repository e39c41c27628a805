// Powers, roots, rounding and transcendental functions.
#include <numbers>

#include "passes/decompose/rule.h"

using namespace mlir;

namespace bide::decompose {
namespace {

Rule unary(Tensor (*body)(const Tensor&)) {
  return pointwise({"self"}, Promotion::ToFloat, [body](const Call&, Operands x) { return body(x[0]); });
}

Rule binary(Tensor (*body)(const Tensor&, const Tensor&)) {
  return pointwise({"self", "other"}, Promotion::ToFloat, [body](const Call&, Operands x) { return body(x[0], x[1]); });
}

/// With the very bits of CUDA's, since the gradient of a maximum norm compares these with what an eager kernel found.
/// Both sides are scaled by a power of two that brings the longer near 1. As an integer, NaN is the longest.
Tensor scaledHypot(const Tensor& a, const Tensor& b) {
  Type i32 = a.builder().getI32Type();
  Tensor first = abs(a).bitcast(i32);
  Tensor second = abs(b).bitcast(i32);
  Tensor longer = maximum(first, second).bitcast(a.dtype());
  Tensor shorter = minimum(first, second).bitcast(a.dtype());
  Tensor exponent = longer.bitcast(i32) & first.constant(0x7E000000);
  Tensor down = (0x7E800000 - exponent).bitcast(a.dtype());
  Tensor x = longer * down;
  Tensor y = shorter * down;
  Tensor length = sqrt(fma(x, x, y * y)) * (exponent + 0x800000).bitcast(a.dtype());
  return where(equal(shorter, kInfinity), kInfinity, where(equal(shorter, 0), longer, length));
}

template <typename Op>
Rule rounding() {
  return pointwise({"self"}, Promotion::Plain, [](const Call& call, Operands x) {
    if (!x[0].isFloat()) return x[0];
    if (!call.flag("decimals")) return apply<Op>(x[0]);
    // In 16 bits, eager's kernels differ in where they round.
    if (bytesPerElement(call.promote({"self"})) == 2) return Tensor();
    double scale = std::pow(10, std::abs(call.integer("decimals")));
    return call.integer("decimals") < 0 ? apply<Op>(x[0] / scale) * scale : apply<Op>(x[0] * scale) / scale;
  });
}

/// Eager has a kernel of its own for each of these exponents. Those that multiply round each product.
Tensor power(const Call& call, Operands x) {
  const Tensor& base = x[0];
  auto rounded = [&](const Tensor& value) { return value.to(call.promote({"self", "exponent"})).widen(); };
  std::optional<double> exponent = call.constant("exponent");
  if (exponent == 0) return base.constant(1);
  if (exponent == 1) return base;
  if (exponent == 2) return base * base;
  if (exponent == 3) return rounded(base * base) * base;
  if (!base.isFloat()) return {};
  if (exponent == 0.5) return sqrt(base);
  if (exponent == -0.5) return rsqrt(base);
  if (exponent == -1) return 1 / base;
  if (exponent == -2) return 1 / rounded(base * base);
  return pow(base, x[1]);
}

Tensor logAddExp(const Tensor& a, const Tensor& b) {
  return where(equal(a, b) & equal(abs(a), kInfinity), a, maximum(a, b) + log1p(exp(-abs(a - b))));
}

Tensor xlogy(const Tensor& x, const Tensor& y) { return where(equal(x, 0) & ~isNan(y), 0, x * log(y)); }

Tensor sinc(const Tensor& x) {
  Tensor angle = x * std::numbers::pi;
  return where(equal(x, 0), 1, apply<math::SinOp>(angle) / angle);
}

Tensor logit(const Call& call, Operands operands) {
  Tensor x = operands[0];
  if (call.has("eps")) {
    Tensor low = call.get("eps", x.dtype());
    x = where(low < 0, x, where(x < low, low, where(x > 1 - low, 1 - low, x)));
  }
  return log(x / (1 - x));
}

}  // namespace

/// The squares of float32 numbers cannot overflow in float64.
Tensor hypot(const Call& call, const Tensor& a, const Tensor& b) {
  if (a.dtype().isF64()) return {};
  if (call.options().cuda) return scaledHypot(a, b);
  Tensor x = a.to(a.builder().getF64Type());
  Tensor y = b.to(x.dtype());
  return where(equal(abs(a), kInfinity) | equal(abs(b), kInfinity), kInfinity, sqrt(x * x + y * y).to(a.dtype()));
}

void addMathRules(Rules& rules) {
  rules["acos"] = unary(apply<math::AcosOp>);
  rules["acosh"] = unary(apply<math::AcoshOp>);
  rules["asin"] = unary(apply<math::AsinOp>);
  rules["asinh"] = unary(apply<math::AsinhOp>);
  rules["atan"] = unary(apply<math::AtanOp>);
  rules["atanh"] = unary(apply<math::AtanhOp>);
  rules["cos"] = unary(apply<math::CosOp>);
  rules["cosh"] = unary(apply<math::CoshOp>);
  rules["erf"] = unary(apply<math::ErfOp>);
  rules["erfc"] = unary(apply<math::ErfcOp>);
  rules["exp"] = unary(exp);
  rules["exp2"] = unary(apply<math::Exp2Op>);
  rules["expm1"] = unary(apply<math::ExpM1Op>);
  rules["log"] = unary(log);
  rules["log10"] = unary(apply<math::Log10Op>);
  rules["log1p"] = unary(log1p);
  rules["log2"] = unary(apply<math::Log2Op>);
  rules["reciprocal"] = unary([](const Tensor& x) { return 1 / x; });
  rules["rsqrt"] = unary(rsqrt);
  rules["sin"] = unary(apply<math::SinOp>);
  rules["sinc"] = unary(sinc);
  rules["sinh"] = unary(apply<math::SinhOp>);
  rules["sqrt"] = unary(sqrt);
  rules["tan"] = unary(apply<math::TanOp>);
  rules["tanh"] = unary(tanh);
  rules["logit"] = pointwise({"self"}, Promotion::ToFloat, logit);

  rules["ceil"] = rounding<math::CeilOp>();
  rules["floor"] = rounding<math::FloorOp>();
  rules["round"] = rounding<math::RoundEvenOp>();
  rules["trunc"] = rounding<math::TruncOp>();
  rules["frac"] = unary([](const Tensor& x) { return x - apply<math::TruncOp>(x); });

  rules["pow"] = pointwise({"self", "exponent"}, Promotion::Plain, power);
  rules["atan2"] = binary(apply<math::Atan2Op, Tensor>);
  rules["copysign"] = binary(apply<math::CopySignOp, Tensor>);
  rules["logaddexp"] = binary(logAddExp);
  rules["xlogy"] = binary(xlogy);
  rules["special_xlog1py"] =
      binary([](const Tensor& x, const Tensor& y) { return where(equal(x, 0) & ~isNan(y), 0, x * log1p(y)); });
  rules["special_entr"] =
      unary([](const Tensor& x) { return where(x < 0, -kInfinity, where(equal(x, 0), 0, -x * log(x))); });
  rules["logaddexp2"] = binary([](const Tensor& a, const Tensor& b) {
    Tensor rest = log1p(apply<math::Exp2Op>(-abs(a - b))) * std::numbers::log2e;
    return where(equal(a, b) & equal(abs(a), kInfinity), a, maximum(a, b) + rest);
  });
  rules["hypot"] = pointwise({"self", "other"}, Promotion::ToFloat,
                             [](const Call& call, Operands x) { return hypot(call, x[0], x[1]); });
  rules["angle"] =
      unary([](const Tensor& x) { return where(isNan(x), x, where(x < 0, x.constant(std::numbers::pi), 0)); });
  rules["logit_backward"] = pointwise({"grad_output", "self"}, Promotion::Plain, [](const Call& call, Operands x) {
    Tensor slope = x[0] / (x[1] * (1 - x[1]));
    double low = call.constant("eps").value_or(-1);
    if (low < 0) return where((x[1] < 0) | (x[1] > 1), std::numeric_limits<double>::quiet_NaN(), slope);
    return where((x[1] < low) | (x[1] > 1 - x[1].constant(low)), 0, slope);
  });
}

}  // namespace bide::decompose
