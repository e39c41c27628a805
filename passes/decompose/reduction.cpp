// Sums, extrema, moments, norms and softmax.
#include "passes/decompose/rule.h"

using namespace mlir;

namespace bide::decompose {
namespace {

/// The dimensions that an op names in `dim`; naming none means all.
Dims reducedDims(const Call& call, const Tensor& x) {
  Dims dims = call.integers("dim");
  if (dims.empty()) return x.allDims();
  for (int64_t& dim : dims) dim = x.wrap(dim);
  llvm::sort(dims);
  return dims;
}

/// The input, cast to the result's dtype first as `dtype=` asks.
Tensor accumulated(const Call& call) { return call.get("self", call.dtype()).widen(); }

Rule plain(ReduceKind kind) {
  return [kind](const Call& call) -> Results {
    Tensor x = accumulated(call);
    return {x.reduce(kind, reducedDims(call, x))};
  };
}

Rule truth(ReduceKind kind) {
  return [kind](const Call& call) -> Results {
    Tensor x = call.get("self", call.builder().getI1Type());
    // Unlike the other reductions, these take an empty list to mean no dimension.
    return {call.has("dim") && call.integers("dim").empty() ? x : x.reduce(kind, reducedDims(call, x))};
  };
}

/// The extreme value and the first position that holds it. NaN beats every number.
Results extremeWithIndex(const Call& call, ReduceKind kind) {
  Tensor x = call["self"].widen();
  if (!call.has("dim")) x = x.reshape(x.numel());
  int64_t dim = call.has("dim") ? x.wrap(call.integer("dim")) : 0;
  Tensor extreme = x.reduce(kind, dim);
  Tensor positions = x.positions(dim);
  Tensor candidates = where(equal(x, extreme) | isNan(x), positions, positions.count(x.size(dim)));
  return {extreme, candidates.reduce(ReduceKind::Min, dim)};
}

Rule extreme(ReduceKind kind) {
  return [kind](const Call& call) -> Results {
    if (call.has("other")) return {};
    return call.has("dim") ? extremeWithIndex(call, kind) : plain(kind)(call);
  };
}

/// Whether the reduced elements lie side by side in memory, so that a second pass finds them close at hand. Float64 has
/// no wider type that could make up for a single pass.
bool takesTwoPasses(ViewType layout, ArrayRef<int64_t> dims) {
  constexpr int64_t kLongestRow = 32768;
  int64_t span = 1;
  for (int64_t dim : dims) span += (layout.getSizes()[dim].estimate() - 1) * layout.getStrides()[dim].estimate();
  return span <= kLongestRow || layout.getDtype().isF64();
}

/// The element that lies so many sixths along each of `dims`, or zero if that is not finite.
Tensor sampleOf(const Tensor& x, ArrayRef<int64_t> dims, int64_t sixths) {
  Exprs sizes = x.sizes();
  Exprs index = identityIndex(sizes.size());
  for (int64_t dim : dims) {
    sizes[dim] = 1;
    index[dim] = Ranges().div(x.size(dim) * sixths, 6);
  }
  Tensor element = x.reindex(sizes, index);
  return where(abs(element) < kInfinity, element, 0);
}

/// The second pass also corrects the rounding of the first, so a row of one value has that value for its mean.
std::pair<Tensor, Tensor> momentsInTwoPasses(const Tensor& x, ArrayRef<int64_t> dims) {
  Tensor rough = x.mean(dims);
  Tensor centered = x - rough;
  Tensor error = centered.mean(dims);
  return {where(abs(rough) < kInfinity, rough + error, rough),
          maximum((centered * centered).mean(dims) - error * error, 0)};
}

/// Sums round a typical element cancel without harm. The median of three passes over an outlier.
std::pair<Tensor, Tensor> momentsInOnePass(const Tensor& x, ArrayRef<int64_t> dims, ViewType layout) {
  std::array samples{sampleOf(x, dims, 1), sampleOf(x, dims, 3), sampleOf(x, dims, 5)};
  Tensor hint = maximum(minimum(samples[0], samples[1]), minimum(maximum(samples[0], samples[1]), samples[2]));
  Type wide = bytesPerElement(layout.getDtype()) == 2 ? x.dtype() : x.builder().getF64Type();
  Tensor offsets = (x - hint).to(wide);
  Tensor mean = offsets.mean(dims);
  Tensor biased = maximum((offsets * offsets).mean(dims) - mean * mean, 0);
  return {(mean + hint.to(wide)).to(x.dtype()), biased.to(x.dtype())};
}

/// Like eager's running mean, it cannot overflow for large values that lie close together.
std::pair<Tensor, Tensor> momentsOfAnyMagnitude(const Tensor& x, ArrayRef<int64_t> dims, ViewType layout) {
  if (x.rank() == 0 || !takesTwoPasses(layout, dims)) return moments(x, dims, layout);
  Tensor hint = sampleOf(x, dims, 3);
  auto [mean, biased] = momentsInTwoPasses(x - hint, dims);
  return {mean + hint, biased};
}

Rule variance(bool root, bool withMean) {
  return [=](const Call& call) -> Results {
    Tensor x = accumulated(call);
    // As eager's CPU kernel does, so that squares neither overflow nor underflow.
    if (!call.options().cuda && call.dtype().isF32()) x = x.to(call.builder().getF64Type());
    Dims dims = reducedDims(call, x);
    auto [mean, biased] = momentsOfAnyMagnitude(x, dims, call.layout("self"));
    Tensor count = x.count(x.countOver(dims));
    Tensor result = biased * (count / maximum(count - call.get("correction", x.dtype(), 1), 0));
    if (root) result = sqrt(result);
    return withMean ? Results{result, mean} : Results{result};
  };
}

Rule norm(StringRef orderName) {
  return [orderName](const Call& call) -> Results {
    std::optional<double> order = call.has(orderName) ? call.constant(orderName) : 2;
    if (!order) return {};
    Tensor x = accumulated(call);
    Dims dims = reducedDims(call, x);
    if (order == 0) return {notEqual(x, 0).to(x.dtype()).sum(dims)};
    if (order == 1 || x.countOver(dims) == 1) return {abs(x).sum(dims)};
    if (order == 2) return {sqrt((x * x).sum(dims))};
    if (std::isinf(*order)) return {abs(x).reduce(*order > 0 ? ReduceKind::Max : ReduceKind::Min, dims)};
    return {pow(pow(abs(x), x.constant(*order)).sum(dims), x.constant(1 / *order))};
  };
}

Rule softmax(bool logarithm) {
  return [logarithm](const Call& call) -> Results {
    Tensor x = call["self"].widen();
    int64_t dim = x.wrap(call.integer("dim"));
    Tensor shifted = x - x.reduce(ReduceKind::Max, dim);
    Tensor weights = exp(shifted);
    return {logarithm ? shifted - log(weights.sum(dim)) : weights * (1 / weights.sum(dim))};
  };
}

Rule softmaxBackward(bool logarithm) {
  return [logarithm](const Call& call) -> Results {
    Tensor y = call["output"].widen();
    Tensor grad = call.get("grad_output", y.dtype());
    int64_t dim = y.wrap(call.integer("dim"));
    return {logarithm ? fma(-exp(y), grad.sum(dim), grad) : y * (grad - (grad * y).sum(dim))};
  };
}

Results isIn(const Call& call) {
  constexpr int64_t kMaxComparisons = 64;
  if (!call.has("elements") || !call.has("test_elements") || call.flag("assume_unique")) return {};
  Tensor tests = call["test_elements"].widen();
  // Eager sorts longer lists, and how it promotes depends on that.
  bool mixes = call["elements"].dtype() != call["test_elements"].dtype();
  if (mixes || !Ranges().isLess(tests.numel(), kMaxComparisons)) return {};
  Exprs sizes(call.sizes());
  sizes.push_back(1);
  Tensor matches = equal(call["elements"].widen().reshape(sizes), tests.reshape(tests.numel()));
  Tensor found = matches.reduce(ReduceKind::Max, matches.rank() - 1);
  return {call.flag("invert") ? ~found : found};
}

}  // namespace

std::pair<Tensor, Tensor> moments(const Tensor& x, ArrayRef<int64_t> dims, ViewType layout) {
  return x.rank() == 0 || takesTwoPasses(layout, dims) ? momentsInTwoPasses(x, dims)
                                                       : momentsInOnePass(x, dims, layout);
}

void addReductionRules(Rules& rules) {
  rules["sum"] = plain(ReduceKind::Sum);
  rules["prod"] = plain(ReduceKind::Product);
  rules["amax"] = plain(ReduceKind::Max);
  rules["amin"] = plain(ReduceKind::Min);
  rules["aminmax"] = [](const Call& call) -> Results {
    return {plain(ReduceKind::Min)(call)[0], plain(ReduceKind::Max)(call)[0]};
  };
  rules["max"] = extreme(ReduceKind::Max);
  rules["min"] = extreme(ReduceKind::Min);
  rules["argmax"] = [](const Call& call) -> Results { return {extremeWithIndex(call, ReduceKind::Max)[1]}; };
  rules["argmin"] = [](const Call& call) -> Results { return {extremeWithIndex(call, ReduceKind::Min)[1]}; };
  rules["isin"] = isIn;
  rules["any"] = truth(ReduceKind::Max);
  rules["all"] = truth(ReduceKind::Min);
  rules["mean"] = [](const Call& call) -> Results {
    Tensor x = accumulated(call);
    return {x.mean(reducedDims(call, x))};
  };
  rules["nansum"] = [](const Call& call) -> Results {
    Tensor x = call["self"];
    return {where(isNan(x.widen()), 0, x).to(call.dtype()).widen().sum(reducedDims(call, x))};
  };
  rules["count_nonzero"] = [](const Call& call) -> Results {
    Tensor x = call["self"].widen();
    return {notEqual(x, 0).to(call.dtype()).sum(reducedDims(call, x))};
  };
  rules["dot"] = rules["vdot"] = [](const Call& call) -> Results {
    return {(call["self"].widen() * call[call.has("other") ? "other" : "tensor"].widen()).sum(0)};
  };
  rules["trace"] = [](const Call& call) -> Results {
    Tensor x = accumulated(call);
    if (!(x.size(0) - x.size(1)).isConstant()) return {};
    Expr length = Ranges().isLess(x.size(0), x.size(1)) ? x.size(0) : x.size(1);
    return {x.reindex(length, {Expr::dim(0), Expr::dim(0)}).sum(0)};
  };
  rules["var"] = variance(false, false);
  rules["std"] = variance(true, false);
  rules["var_mean"] = variance(false, true);
  rules["std_mean"] = variance(true, true);
  rules["linalg_vector_norm"] = norm("ord");
  rules["norm"] = norm("p");
  rules["_softmax"] = softmax(false);
  rules["_log_softmax"] = softmax(true);
  rules["_softmax_backward_data"] = softmaxBackward(false);
  rules["_log_softmax_backward_data"] = softmaxBackward(true);
}

}  // namespace bide::decompose
