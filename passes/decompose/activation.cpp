// Activation functions and their gradients.
#include <numbers>

#include "passes/decompose/shape.h"

using namespace mlir;

namespace bide::decompose {
namespace {

/// Reads a numeric parameter of the op, such as a slope, in the dtype of the computation.
struct Parameters {
  const Call& call;
  Type dtype;
  Tensor operator[](StringRef name) const { return call.get(name, dtype); }
  /// As a kernel sees it that compares in the tensor's own dtype.
  Tensor rounded(StringRef name) const { return call.get(name, call.dtype()).widen(); }
};

Rule forward(Tensor (*body)(const Tensor& x, Parameters)) {
  return pointwise({"self"}, Promotion::Plain,
                   [body](const Call& call, Operands x) { return body(x[0], {call, x[0].dtype()}); });
}

Rule backward(StringRef saved, Tensor (*body)(const Tensor& grad, const Tensor& x, Parameters)) {
  return [=](const Call& op) {
    StringRef grad = op.has("grad_output") ? "grad_output" : "grad_out";
    return pointwise({grad, saved}, Promotion::Plain,
                     [body](const Call& call, Operands x) { return body(x[0], x[1], {call, x[0].dtype()}); })(op);
  };
}

constexpr double kRootHalf = std::numbers::sqrt2 / 2;
constexpr double kGeluScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

Tensor geluTanh(const Tensor& x) { return tanh(kGeluScale * fma(x.constant(kGeluCubic), x * x * x, x)); }

/// Beside 1, a small erf need not have all its digits. On the CPU that saves a third of the work, as it does in eager.
Tensor normalCdfTwice(const Tensor& x, const Call& call) {
  Tensor erf = apply<math::ErfOp>(x * kRootHalf);
  if (auto op = erf.value().getDefiningOp<math::ErfOp>(); op && !call.options().cuda)
    op.setFastmath(arith::FastMathFlags::afn);
  return 1 + erf;
}

Tensor gelu(const Tensor& x, Parameters p) {
  return 0.5 * x * (p.call.text("approximate") == "tanh" ? 1 + geluTanh(x) : normalCdfTwice(x, p.call));
}

Tensor geluBackward(const Tensor& grad, const Tensor& x, Parameters p) {
  if (p.call.text("approximate") != "tanh") {
    Tensor density = exp(-0.5 * x * x) * (kGeluScale / 2);
    return grad * fma(x, density, 0.5 * normalCdfTwice(x, p.call));
  }
  Tensor one = x.constant(1);
  Tensor t = geluTanh(x);
  Tensor innerSlope = kGeluScale * fma(x.constant(3 * kGeluCubic), x * x, one);
  return grad * fma(0.5 * x * fma(-t, t, one), innerSlope, 0.5 * (1 + t));
}

Tensor elu(const Tensor& x, Parameters p) {
  return where(x > 0, x * p["scale"], apply<math::ExpM1Op>(x * p["input_scale"]) * (p["alpha"] * p["scale"]));
}

Tensor eluBackward(const Tensor& grad, const Tensor& x, Parameters p) {
  Tensor negative = p["alpha"] * p["scale"];
  Tensor scaled = grad * p["input_scale"];
  Tensor below = p.call.flag("is_result") ? scaled * (x + negative) : scaled * negative * exp(x * p["input_scale"]);
  return where(x <= 0, below, grad * p["scale"]);
}

Tensor softplus(const Tensor& x, Parameters p) {
  return where(x * p["beta"] > p["threshold"], x, log1p(exp(x * p["beta"])) / p["beta"]);
}

Tensor softplusBackward(const Tensor& grad, const Tensor& x, Parameters p) {
  Tensor z = exp(x * p["beta"]);
  return where(x * p["beta"] > p["threshold"], grad, grad * z / (z + 1));
}

Tensor mishBackward(const Tensor& grad, const Tensor& x, Parameters /*p*/) {
  Tensor t = tanh(log1p(exp(x)));
  return grad * (t + x * sigmoid(x) * (1 - t * t));
}

Tensor siluBackward(const Tensor& grad, const Tensor& x, Parameters /*p*/) {
  Tensor s = sigmoid(x);
  return grad * s * fma(x, 1 - s, x.constant(1));
}

Tensor relu6Shifted(const Tensor& x) { return minimum(maximum(x + 3, 0), 6); }

Tensor hardtanh(const Tensor& x, Parameters p) {
  Tensor low = p.rounded("min_val");
  Tensor high = p.rounded("max_val");
  Tensor raised = where(x < low, low, x);
  return where(raised > high, high, raised);
}

Tensor shrinkBackward(const Tensor& grad, const Tensor& x, Parameters p) {
  return where(abs(x) <= p.rounded("lambd"), 0, grad);
}

/// The two halves of a gated unit's input.
std::pair<Tensor, Tensor> halves(const Tensor& x, int64_t dim) {
  Exprs sizes = x.sizes();
  sizes[dim] = Ranges().div(sizes[dim], 2);
  Exprs index = identityIndex(sizes.size());
  Tensor first = x.reindex(sizes, index);
  index[dim] += sizes[dim];
  return {first, x.reindex(sizes, index)};
}

Results glu(const Call& call) {
  Tensor x = call["self"].widen();
  auto [value, gate] = halves(x, x.wrap(call.integer("dim")));
  return {value * sigmoid(gate)};
}

Results gluBackward(const Call& call) {
  Tensor x = call["self"].widen();
  int64_t dim = x.wrap(call.integer("dim"));
  auto [value, gate] = halves(x, dim);
  Tensor open = sigmoid(gate);
  Tensor grad = call["grad_output"].widen() * open;
  return {join(call, {grad, grad * (1 - open) * value}, dim, x.sizes(), storesPiecesApart(call))};
}

}  // namespace

void addActivationRules(Rules& rules) {
  using X = const Tensor&;
  using P = Parameters;
  rules["relu"] = forward([](X x, P p) { return p.call.options().cuda ? maximum(x, 0) : where(x < 0, 0, x); });
  rules["threshold"] = forward([](X x, P p) { return where(x <= p.rounded("threshold"), p["value"], x); });
  rules["threshold_backward"] =
      backward("self", [](X g, X x, P p) { return where(x <= p.rounded("threshold"), 0, g); });
  rules["leaky_relu"] = forward([](X x, P p) { return where(x > 0, x, x * p["negative_slope"]); });
  rules["leaky_relu_backward"] =
      backward("self", [](X g, X x, P p) { return where(x > 0, g, g * p["negative_slope"]); });
  rules["hardtanh"] = forward(hardtanh);
  rules["hardtanh_backward"] =
      backward("self", [](X g, X x, P p) { return where((x <= p["min_val"]) | (x >= p["max_val"]), 0, g); });
  rules["sigmoid"] = pointwise({"self"}, Promotion::ToFloat, [](const Call&, Operands x) { return sigmoid(x[0]); });
  rules["sigmoid_backward"] = backward("output", [](X g, X y, P) { return g * (1 - y) * y; });
  rules["tanh_backward"] = backward("output", [](X g, X y, P) { return g * fma(-y, y, y.constant(1)); });
  rules["gelu"] = forward(gelu);
  rules["gelu_backward"] = backward("self", geluBackward);
  rules["silu"] = forward([](X x, P) { return x / (1 + exp(-x)); });
  rules["silu_backward"] = backward("self", siluBackward);
  rules["elu"] = forward(elu);
  rules["elu_backward"] = backward("self_or_result", eluBackward);
  rules["softplus"] = forward(softplus);
  rules["softplus_backward"] = backward("self", softplusBackward);
  rules["mish"] = forward([](X x, P) { return x * tanh(log1p(exp(x))); });
  rules["mish_backward"] = backward("self", mishBackward);
  rules["hardsigmoid"] = forward([](X x, P) { return relu6Shifted(x) / 6; });
  rules["hardsigmoid_backward"] = backward("self", [](X g, X x, P) { return where(abs(x) < 3, g * (1.0 / 6), 0); });
  rules["hardswish"] = forward([](X x, P) { return x * relu6Shifted(x) / 6; });
  rules["hardswish_backward"] =
      backward("self", [](X g, X x, P) { return where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g)); });
  rules["hardshrink"] = forward([](X x, P p) { return shrinkBackward(x, x, p); });
  rules["softshrink"] = forward([](X x, P p) { return shrinkBackward(x - sign(x) * p.rounded("lambd"), x, p); });
  rules["hardshrink_backward"] = rules["softshrink_backward"] = backward("self", shrinkBackward);
  rules["log_sigmoid_forward"] = [](const Call& call) -> Results {
    Tensor x = call["self"].widen();
    Tensor saved = exp(-abs(x));
    return {minimum(x, 0) - log1p(saved), saved};
  };
  rules["log_sigmoid_backward"] = [](const Call& call) -> Results {
    Tensor x = call["self"].widen();
    // Only the CPU's forward pass keeps the exponential.
    bool isKept = call["buffer"].sizes() == x.sizes() && !call.options().cuda;
    Tensor small = isKept ? call["buffer"].widen() : exp(-abs(x));
    Tensor share = small / (1 + small);
    return {call["grad_output"].widen() * where(x < 0, 1 - share, share)};
  };
  rules["glu"] = glu;
  rules["glu_backward"] = gluBackward;
  rules["_prelu_kernel"] = pointwise({"self", "weight"}, Promotion::Plain,
                                     [](const Call&, Operands x) { return where(x[0] > 0, x[0], x[0] * x[1]); });
  rules["_prelu_kernel_backward"] = [](const Call& call) -> Results {
    Tensor x = call["self"].widen();
    Tensor grad = call["grad_output"].widen();
    return {where(x > 0, grad, call["weight"].widen() * grad), where(x > 0, 0, x * grad)};
  };
}

}  // namespace bide::decompose
