// Layer, RMS, batch and group normalization.
#include "passes/decompose/rule.h"

using namespace mlir;

namespace bide::decompose {
namespace {

Dims dimsBetween(int64_t first, int64_t last) { return llvm::to_vector<4>(llvm::seq(first, last)); }

Dims allButChannels(const Tensor& x) {
  Dims dims = x.allDims();
  dims.erase(dims.begin() + 1);
  return dims;
}

/// The first dimension that a layer norm normalizes over.
int64_t firstNormalized(const Call& call, const Tensor& x) {
  return x.rank() - static_cast<int64_t>(call.args().getAs<ArrayAttr>("normalized_shape").size());
}

Tensor perChannel(const Call& call, StringRef name, const Tensor& x, double otherwise = 0) {
  Tensor parameter = call.get(name, x.dtype(), otherwise);
  return call.has(name) ? parameter.along(1, x.rank()) : parameter;
}

/// A backward op returns only the gradients that were asked for.
Results selected(const Call& call, ArrayRef<Tensor> gradients) {
  Dims mask = call.integers("output_mask");
  Results results;
  for (auto [i, gradient] : llvm::enumerate(gradients)) {
    if (mask.empty() || mask[i] != 0) results.push_back(gradient);
  }
  return results;
}

/// The gradient of (x - mean) * rstd, given that of its result.
Tensor normalizedBackward(const Tensor& grad, const Tensor& normalized, const Tensor& rstd, ArrayRef<int64_t> dims) {
  return (grad - fma(normalized, (grad * normalized).mean(dims), grad.mean(dims))) * rstd;
}

Results layerNorm(const Call& call) {
  Tensor x = call["input"].widen();
  auto [mean, variance] = moments(x, dimsBetween(firstNormalized(call, x), x.rank()), call.layout("input"));
  Tensor rstd = rsqrt(variance + call.get("eps", x.dtype()));
  return {fma((x - mean) * rstd, call.get("weight", x.dtype(), 1), call.get("bias", x.dtype())), mean, rstd};
}

Results layerNormBackward(const Call& call) {
  Tensor x = call["input"].widen();
  Tensor grad = call.get("grad_out", x.dtype());
  Tensor rstd = call.get("rstd", x.dtype());
  Tensor normalized = (x - call.get("mean", x.dtype())) * rstd;
  int64_t first = firstNormalized(call, x);
  Dims outer = dimsBetween(0, first);
  Tensor weighted = grad * call.get("weight", x.dtype(), 1);
  return selected(call, {normalizedBackward(weighted, normalized, rstd, dimsBetween(first, x.rank())),
                         (grad * normalized).sum(outer), grad.sum(outer)});
}

Results rmsNorm(const Call& call) {
  Tensor x = call["input"].widen();
  double epsilon = x.dtype().isF64() ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
  Tensor square = (x * x).mean(dimsBetween(firstNormalized(call, x), x.rank()));
  Tensor rstd = rsqrt(square + call.get("eps", x.dtype(), epsilon));
  return {x * rstd * call.get("weight", x.dtype(), 1), rstd};
}

Results rmsNormBackward(const Call& call) {
  Tensor x = call["input"].widen();
  int64_t first = firstNormalized(call, x);
  Exprs perRow = x.sizes();
  std::fill(perRow.begin() + first, perRow.end(), 1);
  Tensor grad = call.get("grad_out", x.dtype());
  Tensor rstd = call.get("rstd", x.dtype()).reshape(perRow);
  Tensor normalized = x * rstd;
  Tensor weighted = grad * call.get("weight", x.dtype(), 1);
  Tensor projection = (weighted * normalized).mean(dimsBetween(first, x.rank()));
  return selected(call, {(weighted - normalized * projection) * rstd, (grad * normalized).sum(dimsBetween(0, first))});
}

/// `cudnn` picks that variant's names, and its extra result, which the generated backward has no use for.
Results batchNorm(const Call& call, bool cudnn) {
  Tensor x = call["input"].widen();
  bool training = call.flag("training");
  Dims dims = allButChannels(x);
  Tensor runningMean = perChannel(call, "running_mean", x);
  Tensor runningVariance = perChannel(call, "running_var", x);
  auto [mean, variance] = training ? moments(x, dims, call.layout("input")) : std::pair(runningMean, runningVariance);
  Tensor rstd = rsqrt(variance + call.get(cudnn ? "epsilon" : "eps", x.dtype()));
  Results results{fma(x - mean, rstd * perChannel(call, "weight", x, 1), perChannel(call, "bias", x)), mean, rstd};
  if (cudnn) {
    if (product(call.outputs()[3].getSizes()) != 0) return {};
    results.push_back(x.constant(0));
  }
  Tensor momentum = call.get(cudnn ? "exponential_average_factor" : "momentum", x.dtype());
  auto update = [&](const Tensor& running, const Tensor& current) {
    if (results.size() == call.outputs().size()) return;
    results.push_back(training ? fma(momentum, current, (1 - momentum) * running) : running);
  };
  Tensor count = x.count(x.countOver(dims));
  if (call.has("running_mean")) update(runningMean, mean);
  if (call.has("running_var")) update(runningVariance, variance * (count / (count - 1)));
  return results;
}

Results batchNormBackward(const Call& call, bool cudnn) {
  Tensor x = call["input"].widen();
  Tensor grad = call.get(cudnn ? "grad_output" : "grad_out", x.dtype());
  Dims dims = allButChannels(x);
  bool training = cudnn || call.flag("train");
  Tensor rstd = training ? perChannel(call, cudnn ? "save_var" : "save_invstd", x)
                         : rsqrt(perChannel(call, "running_var", x) + call.get("eps", x.dtype()));
  Tensor centered = x - perChannel(call, training ? "save_mean" : "running_mean", x);
  Tensor biasGrad = grad.sum(dims);
  Tensor weightGrad = (grad * centered).sum(dims) * rstd;
  Tensor count = x.count(x.countOver(dims));
  Tensor projected = training ? grad - fma(centered, weightGrad * rstd / count, biasGrad / count) : grad;
  return selected(call, {projected * (rstd * perChannel(call, "weight", x, 1)), weightGrad, biasGrad});
}

/// Group norm's tensors as [batch, groups, channels of a group, positions].
struct Groups {
  Groups(const Call& call, const Tensor& input) : call(call), dtype(widened(input.dtype())) {
    Expr groups = call.integer("group");
    sizes = {input.size(0), groups, Ranges().div(input.size(1), groups),
             product(ExprRange(input.sizes()).drop_front(2))};
  }
  Tensor full(StringRef name) const { return call.get(name, dtype).reshape(sizes); }
  Tensor perGroup(StringRef name) const { return call.get(name, dtype).reshape({sizes[0], sizes[1], 1, 1}); }
  Tensor perChannel(StringRef name, double otherwise) const {
    Tensor parameter = call.get(name, dtype, otherwise);
    return call.has(name) ? parameter.reshape({sizes[1], sizes[2], 1}) : parameter;
  }

  const Call& call;
  Type dtype;
  Exprs sizes;
};

Results groupNorm(const Call& call) {
  Groups groups(call, call["input"]);
  Tensor x = groups.full("input");
  Exprs strides = contiguousStrides(groups.sizes);
  // Eager makes the input contiguous, but that copy is never made here.
  if (call.options().channelsLast) strides = {strides[0], groups.sizes[2], 1, groups.sizes[1] * groups.sizes[2]};
  auto layout = ViewType::get(x.dtype().getContext(), call.layout("input").getDtype(), groups.sizes, strides, 0);
  auto [mean, variance] = moments(x, {2, 3}, layout);
  Tensor rstd = rsqrt(variance + call.get("eps", x.dtype()));
  return {fma((x - mean) * rstd, groups.perChannel("weight", 1), groups.perChannel("bias", 0)), mean, rstd};
}

Results groupNormBackward(const Call& call) {
  Groups groups(call, call["input"]);
  Tensor grad = groups.full("grad_out");
  Tensor rstd = groups.perGroup("rstd");
  Tensor normalized = (groups.full("input") - groups.perGroup("mean")) * rstd;
  // One pass over the positions serves all four sums, in any layout.
  Tensor total = grad.sum(3);
  Tensor projection = (grad * normalized).sum(3);
  Tensor weight = groups.perChannel("weight", 1);
  auto groupMean = [&](const Tensor& sums) { return (sums * weight).sum(2) / grad.count(grad.countOver({2, 3})); };
  return selected(call, {(grad * weight - fma(normalized, groupMean(projection), groupMean(total))) * rstd,
                         projection.sum(0), total.sum(0)});
}

}  // namespace

void addNormRules(Rules& rules) {
  rules["native_layer_norm"] = layerNorm;
  rules["native_layer_norm_backward"] = layerNormBackward;
  rules["_fused_rms_norm"] = rmsNorm;
  rules["_fused_rms_norm_backward"] = rmsNormBackward;
  rules["native_batch_norm"] =
      rules["_native_batch_norm_legit"] = [](const Call& call) { return batchNorm(call, false); };
  rules["native_batch_norm_backward"] = [](const Call& call) { return batchNormBackward(call, false); };
  rules["cudnn_batch_norm"] = [](const Call& call) { return batchNorm(call, true); };
  rules["cudnn_batch_norm_backward"] = [](const Call& call) { return batchNormBackward(call, true); };
  rules["native_group_norm"] = groupNorm;
  rules["native_group_norm_backward"] = groupNormBackward;
}

}  // namespace bide::decompose
