// Notices that a library has put a kernel of its own in the place of one of ATen's.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace bide {

c10::impl::OperatorEntry& entryOf(c10::OperatorHandle op);

bool hasPythonKernel(const c10::OperatorHandle& op, c10::DeviceType device);

class OverrideCheck {
 public:
  /// Cheap enough for every call, since the dispatcher tells nobody of a new kernel.
  bool isOverridden(const c10::OperatorHandle& op, c10::DeviceType device) const;

 private:
  /// For the CPU and for CUDA, the function that was last found to be ATen's own.
  mutable std::array<uintptr_t, 2> builtIn_{~uintptr_t{0}, ~uintptr_t{0}};
};

}  // namespace bide
