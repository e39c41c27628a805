#include "passes/decompose/depthwise.h"

#include "passes/decompose/windows.h"

using namespace mlir;

namespace bide::decompose {
namespace {

/// cuDNN is faster for 7x7.
constexpr int64_t kMaxWindow = 25;
constexpr int64_t kLongestRun = 8;

class Depthwise {
 public:
  Depthwise(const Call& call, const Tensor& input, const Tensor& weight)
      : input_(input),
        height_(weight.size(2).constantPart()),
        width_(weight.size(3).constantPart()),
        slides_(slidesOf(call)) {
    // Neighbouring channels' weights must be neighbours too.
    Expr channels = weight.size(0);
    weight_ = load(store(weight, {1, 1, channels * width_, channels}), weight.builder()).widen();
  }

  Tensor forward(ExprRange sizes) const {
    Tensor total = weight_.constant(0);
    for (int64_t tap = 0; tap < height_ * width_; ++tap) {
      total = fma(seen(sizes, identityIndex(4), tap),
                  weight_.reindex(sizes, {Expr::dim(1), 0, tap / width_, tap % width_}), total);
    }
    return total;
  }

  Tensor inputGradient(const Tensor& gradient) const {
    Exprs sizes = gradient.sizes();
    sizes.append({height_, width_});
    Tensor windows = gradient.reindex(sizes, identityIndex(4)) *
                     weight_.reindex(sizes, {Expr::dim(1), 0, Expr::dim(4), Expr::dim(5)});
    return fold(fold(windows, 3, input_.size(3), slides_[1]), 2, input_.size(2), slides_[0]);
  }

  /// Runs of neighbouring columns are summed first, so that the places in the window share their loads.
  Tensor weightGradient(const Tensor& gradient) const {
    Exprs runs = gradient.sizes();
    int64_t run = kLongestRun;
    while (!runs[3].exactDiv(run)) --run;
    runs[3] = Ranges().div(runs[3], run);
    Tensor result = weight_.constant(0).expand(weight_.sizes());
    for (int64_t tap = 0; tap < height_ * width_; ++tap) {
      Tensor total = weight_.constant(0);
      for (int64_t step = 0; step < run; ++step) {
        Exprs index = identityIndex(4);
        index[3] = index[3] * run + step;
        total = fma(seen(runs, index, tap), gradient.reindex(runs, index).widen(), total);
      }
      Exprs place{0, Expr::dim(0), Expr::dim(2) - (tap / width_), Expr::dim(3) - (tap % width_)};
      result = total.sum({0, 2, 3}).over(result, place);
    }
    return result;
  }

 private:
  /// What the window of the output at `index` holds in the place `tap`.
  Tensor seen(ExprRange sizes, Exprs index, int64_t tap) const {
    index[2] = slides_[0].position(index[2], tap / width_);
    index[3] = slides_[1].position(index[3], tap % width_);
    return input_.over(input_.constant(0).expand(sizes), index).widen();
  }

  Tensor input_;
  Tensor weight_;
  int64_t height_;
  int64_t width_;
  Slides slides_;
};

}  // namespace

bool isSmallDepthwise(const Call& call) {
  ExprRange input = call.layout("input").getSizes();
  ExprRange weight = call.layout("weight").getSizes();
  Dims wanted = call.integers("output_mask");
  if (input.size() != 4 || weight.size() != 4 || call.flag("transposed") || call.has("bias") ||
      (!wanted.empty() && wanted[2] != 0)) {
    return false;
  }
  Expr window = weight[2] * weight[3];
  return call["input"].isFloat() && weight[0] == input[1] && weight[1] == 1 && window.isConstant() &&
         window.constantPart() <= kMaxWindow;
}

Results convolveDepthwise(const Call& call, Operands operands) {
  Depthwise convolution(call, operands.end()[-2], call["weight"]);
  Dims wanted = call.integers("output_mask");
  if (wanted.empty()) return {convolution.forward(call.sizes())};
  Results gradients;
  if (wanted[0] != 0) gradients.push_back(convolution.inputGradient(operands[0].widen()));
  if (wanted[1] != 0) gradients.push_back(convolution.weightGradient(operands[0]));
  return gradients;
}

}  // namespace bide::decompose
