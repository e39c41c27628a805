#pragma once

#include "passes/decompose/rule.h"

namespace bide::decompose {

/// How windows move along one axis.
struct Slide {
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t padding = 0;

  /// Where the element `step` of the window `window` lies.
  Expr position(const Expr& window, const Expr& step) const { return window * stride + step * dilation - padding; }
};

using Slides = llvm::SmallVector<Slide, 2>;

/// Down the rows and along the columns of an image, from the arguments of these names.
Slides slidesOf(const Call& call);

/// Sums windows back onto the axis `dim` of `size` places. `windows` has their elements along its last dimension.
Tensor fold(const Tensor& windows, int dim, const Expr& size, Slide slide);

}  // namespace bide::decompose
