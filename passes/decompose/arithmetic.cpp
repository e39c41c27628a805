// Arithmetic, comparisons, logic and selection.
#include "passes/decompose/rule.h"

using namespace mlir;

namespace bide::decompose {
namespace {

Rule binary(Tensor (*body)(const Tensor&, const Tensor&)) {
  return pointwise({"self", "other"}, Promotion::Plain, [body](const Call&, Operands x) { return body(x[0], x[1]); });
}

Rule unary(Tensor (*body)(const Tensor&)) {
  return pointwise({"self"}, Promotion::Plain, [body](const Call&, Operands x) { return body(x[0]); });
}

Rule logical(Tensor (*body)(const Tensor&, const Tensor&)) {
  return [body](const Call& call) -> Results {
    Type boolean = call.builder().getI1Type();
    return {body(call["self"].to(boolean), call["other"].to(boolean))};
  };
}

/// Some eager kernels take a number at their full precision, where others first round it to the tensor's dtype.
Tensor unrounded(const Call& call, StringRef name, const Tensor& rounded) {
  return call.isNumber(name) ? call.get(name, rounded.dtype()) : rounded;
}

/// The CPU's kernels do so for a second operand that has one element, whatever it is.
Tensor unroundedFactor(const Call& call, const Tensor& rounded) {
  if (call.options().cuda) return unrounded(call, "other", rounded);
  return call["other"].numel() == 1 ? call.get("other", rounded.dtype()) : rounded;
}

/// first + alpha * second, or first - alpha * second.
Rule addition(StringRef first, StringRef second, bool subtract) {
  return pointwise({first, second}, Promotion::Plain, [=](const Call& call, Operands x) {
    bool cuda = call.options().cuda;
    Tensor a = cuda ? unrounded(call, first, x[0]) : x[0];
    Tensor b = cuda ? unrounded(call, second, x[1]) : x[1];
    if (!call.has("alpha") || call.constant("alpha") == 1) return subtract ? a - b : a + b;
    Tensor alpha = call.get("alpha", cuda ? a.dtype() : call.promote({first, second})).widen();
    return fma(subtract ? -alpha : alpha, b, a);
  });
}

/// Division that cannot trap. Eager has refused a zero on the CPU, and leaves its result undefined on CUDA.
std::pair<Tensor, Tensor> truncatedDivision(const Tensor& a, const Tensor& b) {
  if (a.isUnsigned()) {
    Tensor safe = maximum(b, 1);
    return {apply<arith::DivUIOp>(a, safe), apply<arith::RemUIOp>(a, safe)};
  }
  Tensor negates = equal(b, -1);
  Tensor safe = where(equal(b, 0) | negates, 1, b);
  return {where(negates, -a, apply<arith::DivSIOp>(a, safe)), apply<arith::RemSIOp>(a, safe)};
}

Tensor fmod(const Tensor& a, const Tensor& b) {
  return a.isFloat() ? apply<arith::RemFOp>(a, b) : truncatedDivision(a, b).second;
}

Tensor signsDiffer(const Tensor& rest, const Tensor& divisor) {
  return notEqual(rest, 0) & ((rest < 0) ^ (divisor < 0));
}

Tensor remainder(const Tensor& a, const Tensor& b) {
  Tensor rest = fmod(a, b);
  return where(signsDiffer(rest, b), rest + b, rest);
}

/// CUDA divides by a number through its reciprocal.
Tensor quotient(const Call& call, const Tensor& a, const Tensor& b) {
  return call.options().cuda && call.isNumber("other") ? a * (1 / b) : a / b;
}

Tensor floorDivide(const Call& call, Operands x) {
  const Tensor& a = x[0];
  if (!a.isFloat()) {
    auto [truncated, rest] = truncatedDivision(a, x[1]);
    return where(signsDiffer(rest, x[1]), truncated - 1, truncated);
  }
  // Eager rounds the steps of this to 16 bits in ways that differ from kernel to kernel.
  if (bytesPerElement(call.promote({"self", "other"})) == 2) return {};
  const Tensor& b = x[1];
  Tensor rest = fmod(a, b);
  Tensor exact = quotient(call, a - rest, b);
  exact = where(signsDiffer(rest, b), exact - 1, exact);
  Tensor whole = floor(exact);
  whole = where(exact - whole > 0.5, whole + 1, whole);
  whole = where(equal(exact, 0), apply<math::CopySignOp>(a.constant(0), a / b), whole);
  return where(equal(b, 0), a / b, whole);
}

Tensor truncDivide(const Call& call, Operands x) {
  if (!x[0].isFloat()) return truncatedDivision(x[0], x[1]).first;
  if (bytesPerElement(call.promote({"self", "other"})) == 2) return {};
  return apply<math::TruncOp>(quotient(call, x[0], x[1]));
}

Results divide(const Call& call) {
  StringRef mode = call.text("rounding_mode");
  if (!mode.empty())
    return pointwise({"self", "other"}, Promotion::Plain, mode == "floor" ? floorDivide : truncDivide)(call);
  return pointwise({"self", "other"}, Promotion::ToFloat, [](const Call& op, Operands x) {
    return quotient(op, op.options().cuda ? unrounded(op, "self", x[0]) : x[0], unroundedFactor(op, x[1]));
  })(call);
}

/// Shifts by the width or more give 0 or the sign, as eager's do.
Tensor shiftLeft(const Tensor& a, const Tensor& b) {
  double width = a.dtype().getIntOrFloatBitWidth();
  Tensor valid = (b >= 0) & (b < width);
  return where(valid, apply<arith::ShLIOp>(a, where(valid, b, 0)), 0);
}

Tensor shiftRight(const Tensor& a, const Tensor& b) {
  double width = a.dtype().getIntOrFloatBitWidth();
  Tensor valid = (b >= 0) & (b < width);
  if (a.isUnsigned()) return where(valid, apply<arith::ShRUIOp>(a, where(valid, b, 0)), 0);
  return apply<arith::ShRSIOp>(a, where(valid, b, width - 1));
}

Tensor clamp(const Call& /*call*/, Operands x) {
  Tensor result = x[0];
  if (x[1]) result = where((result < x[1]) | isNan(x[1]), x[1], result);
  if (x[2]) result = where((result > x[2]) | isNan(x[2]), x[2], result);
  return result;
}

Tensor lerp(const Call& call, Operands x) {
  Tensor weight = call.get("weight", x[0].dtype());
  Tensor small = abs(weight) < 0.5;
  return fma(where(small, weight, weight - 1), x[1] - x[0], where(small, x[0], x[1]));
}

Rule addScaled(bool divide) {
  return pointwise({"self", "tensor1", "tensor2"}, Promotion::Plain, [divide](const Call& call, Operands x) {
    Tensor value = call.get("value", x[0].dtype(), 1);
    if (call.options().cuda) return fma(value, divide ? x[1] / x[2] : x[1] * x[2], x[0]);
    return divide ? x[0] + value * x[1] / x[2] : fma(value * x[1], x[2], x[0]);
  });
}

Results nanToNum(const Call& call) {
  Tensor x = call["self"];
  if (!x.isFloat()) return {x};
  APFloat largest = APFloat::getLargest(cast<FloatType>(x.dtype()).getFloatSemantics());
  double limit = largest.convertToDouble();
  Tensor finite = where(equal(x.widen(), kInfinity), call.get("posinf", x.dtype(), limit), x);
  finite = where(equal(x.widen(), -kInfinity), call.get("neginf", x.dtype(), -limit), finite);
  return {where(isNan(x.widen()), call.get("nan", x.dtype()), finite)};
}

Tensor never(const Tensor& x) { return x.constant(0).to(x.builder().getI1Type()); }

Tensor signBit(const Tensor& x) { return x.isFloat() ? apply<math::CopySignOp>(x.constant(1), x) < 0 : x < 0; }

}  // namespace

void addArithmeticRules(Rules& rules) {
  rules["add"] = addition("self", "other", false);
  rules["sub"] = addition("self", "other", true);
  rules["rsub"] = addition("other", "self", true);
  rules["mul"] = pointwise({"self", "other"}, Promotion::Plain, [](const Call& call, Operands x) {
    return (call.options().cuda ? unrounded(call, "self", x[0]) : x[0]) * unroundedFactor(call, x[1]);
  });
  rules["div"] = divide;
  rules["floor_divide"] = pointwise({"self", "other"}, Promotion::Plain, floorDivide);
  rules["fmod"] = binary(fmod);
  rules["remainder"] = binary(remainder);
  rules["addcmul"] = addScaled(false);
  rules["addcdiv"] = addScaled(true);
  rules["lerp"] = pointwise({"self", "end"}, Promotion::Plain, lerp);
  rules["neg"] = unary(operator-);
  rules["abs"] = unary(abs);
  rules["sign"] = rules["sgn"] = unary(sign);
  rules["signbit"] = unary(signBit);

  rules["eq"] = binary(equal);
  rules["ne"] = binary(notEqual);
  rules["lt"] = binary(operator<);
  rules["le"] = binary(operator<=);
  rules["gt"] = binary(operator>);
  rules["ge"] = binary(operator>=);
  rules["isnan"] = unary(isNan);
  rules["isinf"] = unary([](const Tensor& x) { return x.isFloat() ? equal(abs(x), kInfinity) : never(x); });
  rules["isposinf"] = unary([](const Tensor& x) { return x.isFloat() ? equal(x, kInfinity) : never(x); });
  rules["isneginf"] = unary([](const Tensor& x) { return x.isFloat() ? equal(x, -kInfinity) : never(x); });

  rules["bitwise_and"] = binary(operator&);
  rules["bitwise_or"] = binary(operator|);
  rules["bitwise_xor"] = binary(operator^);
  rules["bitwise_not"] = unary(operator~);
  rules["bitwise_left_shift"] = rules["__lshift__"] = rules["__ilshift__"] = binary(shiftLeft);
  rules["bitwise_right_shift"] = rules["__rshift__"] = rules["__irshift__"] = binary(shiftRight);
  rules["logical_and"] = logical(operator&);
  rules["logical_or"] = logical(operator|);
  rules["logical_xor"] = logical(operator^);
  rules["logical_not"] = unary([](const Tensor& x) { return equal(x, 0); });

  rules["maximum"] = binary(maximum);
  rules["minimum"] = binary(minimum);
  rules["fmax"] = binary([](const Tensor& a, const Tensor& b) { return where((a > b) | isNan(b), a, b); });
  rules["fmin"] = binary([](const Tensor& a, const Tensor& b) { return where((a < b) | isNan(b), a, b); });
  rules["clamp"] = rules["clamp_min"] = rules["clamp_max"] = pointwise({"self", "min", "max"}, Promotion::Plain, clamp);
  rules["nan_to_num"] = nanToNum;
  rules["heaviside"] = pointwise({"self", "values"}, Promotion::Plain, [](const Call&, Operands x) {
    return where(equal(x[0], 0), x[1], (x[0] > 0).to(x[0].dtype()));
  });
  rules["where"] = [](const Call& call) -> Results {
    Type common = call.promote({"self", "other"});
    return {
        where(call.get("condition", call.builder().getI1Type()), call.get("self", common), call.get("other", common))};
  };
  rules["masked_fill"] = [](const Call& call) -> Results {
    // Eager reads such a value, to check that it fits.
    if (!call.isNumber("value") && call["value"].dtype() != call.dtype()) return {};
    return {where(call["mask"], call.get("value", call.dtype()), call["self"])};
  };
}

}  // namespace bide::decompose
