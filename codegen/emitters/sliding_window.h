// Finds a window that slides down a kernel's rows, as in a pooling or a depthwise convolution with channels last.
#pragma once

#include "codegen/emitters/kernel_analysis.h"

namespace bide {

struct SlidingWindow {
  /// The loads of one buffer that make up the window.
  int64_t size = 0;
  int64_t elementBytes = 0;
  /// How many neighbouring rows one thread best takes, so that they share loads and the rest still fit in registers.
  int64_t rows = 1;
};

std::optional<SlidingWindow> findSlidingWindow(const KernelAnalysis& analysis);

}  // namespace bide
