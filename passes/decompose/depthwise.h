// Depthwise convolutions as generated kernels, unrolled over the window. With channels last, cuDNN builds a kernel for
// each of their shapes, which takes it many times longer, and nothing can be fused with it.
#pragma once

#include "passes/decompose/rule.h"

namespace bide::decompose {

/// Whether this convolution or its backward has one small two-dimensional window for each channel, and no bias.
bool isSmallDepthwise(const Call& call);

/// The results of such a call, from its tensor arguments in their order.
Results convolveDepthwise(const Call& call, Operands operands);

}  // namespace bide::decompose
