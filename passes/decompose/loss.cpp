// Loss functions and their gradients.
#include "passes/decompose/shape.h"

using namespace mlir;

namespace bide::decompose {
namespace {

/// at::Reduction.
constexpr int64_t kNone = 0;
constexpr int64_t kMean = 1;

using Elementwise = Tensor (*)(const Call&, const Tensor& x, const Tensor& target);

Tensor evaluate(const Call& call, Elementwise body) {
  Type dtype = widened(call.dtype());
  return body(call, call.get("self", dtype), call.get("target", dtype)) * call.get("weight", dtype, 1);
}

Rule loss(Elementwise body) {
  return [body](const Call& call) -> Results {
    Tensor each = evaluate(call, body).to(call.dtype()).widen();
    if (call.integer("reduction") == kNone) return {each};
    return {call.integer("reduction") == kMean ? each.mean(each.allDims()) : each.sum(each.allDims())};
  };
}

Rule lossBackward(Elementwise slope) {
  return [slope](const Call& call) -> Results {
    Tensor each = evaluate(call, slope);
    Tensor grad = call.get("grad_output", each.dtype());
    return {each * (call.integer("reduction") == kMean ? grad / grad.count(call["self"].numel()) : grad)};
  };
}

/// The targets of a negative log likelihood, shaped to broadcast against the scores.
struct Targets {
  explicit Targets(const Call& call) : scores(call["self"].widen()), classDim(scores.rank() == 1 ? 0 : 1) {
    Exprs sizes = scores.sizes();
    sizes[classDim] = 1;
    Tensor target = call.get("target", call.builder().getI64Type()).reshape(sizes);
    counted = notEqual(target, target.count(call.integer("ignore_index")));
    classes = call.checked(where(counted, target, 0), scores.size(classDim));
    weights = call.get("weight", scores.dtype(), 1);
    if (call.has("weight"))
      weights = weights.reshape(weights.numel()).reindex(sizes, Expr::dim(scores.rank()), classes);
  }

  Tensor scores;
  int64_t classDim;
  Tensor counted;
  Tensor classes;
  Tensor weights;
};

Results nllLoss(const Call& call) {
  Targets targets(call);
  Exprs index = identityIndex(targets.scores.rank());
  index[targets.classDim] = Expr::dim(targets.scores.rank());
  Tensor picked = targets.scores.reindex(targets.classes.sizes(), index, targets.classes);
  Tensor each = where(targets.counted, -picked * targets.weights, 0);
  int64_t reduction = call.integer("reduction");
  if (reduction == kNone && targets.scores.rank() > 1) return {each, each.constant(0)};
  Tensor totalWeight = where(targets.counted, targets.weights, 0).sum(each.allDims());
  Tensor total = each.sum(each.allDims());
  return {reduction == kMean ? total / totalWeight : total, totalWeight};
}

Results nllLossBackward(const Call& call) {
  Targets targets(call);
  Tensor grad = call["grad_output"].widen();
  if (grad.numel() == targets.classes.numel()) grad = grad.reshape(targets.classes.sizes());
  if (call.integer("reduction") == kMean) grad = grad / call["total_weight"].widen();
  Tensor slope = where(targets.counted, -grad * targets.weights, 0);
  // With nothing to fuse into, it is cheaper to clear the result and then store one element for each target.
  if (storesPiecesApart(call) && !isReadInGraph(call)) {
    Exprs strides = contiguousStrides(call.sizes());
    Exprs index = identityIndex(targets.scores.rank());
    index[targets.classDim] = Expr::dim(targets.scores.rank());
    Tensor slopes = slope.to(call.dtype()).expand(targets.classes.sizes());
    Value zeros = store(slopes.constant(0).expand(call.sizes()), strides).flat;
    return {slopes.with(ScatterOp::create(call.builder(), slopes.value(), zeros, ExprRange(dot(index, strides)),
                                          targets.classes.value()))};
  }
  // Narrow integers compare faster, and the class has been checked to fit.
  Type narrow =
      call.builder().getIntegerType(Ranges().isLess(targets.scores.size(targets.classDim), INT32_MAX) ? 32 : 64);
  return {where(equal(targets.scores.positions(targets.classDim).to(narrow), targets.classes.to(narrow)), slope, 0)};
}

}  // namespace

void addLossRules(Rules& rules) {
  using X = const Tensor&;
  rules["nll_loss_forward"] = rules["nll_loss2d_forward"] = nllLoss;
  rules["nll_loss_backward"] = rules["nll_loss2d_backward"] = nllLossBackward;
  rules["binary_cross_entropy"] = loss([](const Call& call, X x, X y) {
    constexpr double kLeastLog = -100;
    Tensor isWrong = ~((x >= 0) & (x <= 1) & (y >= 0) & (y <= 1));
    // The check gives zero, which is added so that the loss depends on it.
    return (y - 1) * maximum(log1p(-x), kLeastLog) - y * maximum(log(x), kLeastLog) +
           call.checked(isWrong, 1).to(x.dtype());
  });
  rules["binary_cross_entropy_backward"] = lossBackward([](const Call&, X x, X y) {
    constexpr float kLeastVariance = 1e-12;
    return (x - y) / maximum((1 - x) * x, kLeastVariance);
  });
  rules["mse_loss"] = loss([](const Call&, X x, X y) { return (x - y) * (x - y); });
  rules["mse_loss_backward"] = lossBackward([](const Call&, X x, X y) { return 2 * (x - y); });
  rules["smooth_l1_loss"] = loss([](const Call& call, X x, X y) {
    Tensor beta = call.get("beta", x.dtype());
    Tensor distance = abs(x - y);
    return where(distance < beta, 0.5 * distance * distance / beta, distance - 0.5 * beta);
  });
  rules["smooth_l1_loss_backward"] = lossBackward([](const Call& call, X x, X y) {
    if (call.constant("beta") == 0) return sign(x - y);
    return minimum(maximum((x - y) / call.get("beta", x.dtype()), -1), 1);
  });
  rules["huber_loss"] = loss([](const Call& call, X x, X y) {
    Tensor delta = call.get("delta", x.dtype());
    Tensor distance = abs(x - y);
    return where(distance < delta, 0.5 * distance * distance, delta * (distance - 0.5 * delta));
  });
  rules["huber_loss_backward"] = lossBackward([](const Call& call, X x, X y) {
    Tensor delta = call.get("delta", x.dtype());
    return minimum(maximum(x - y, -delta), delta);
  });
}

}  // namespace bide::decompose
