// The `bide` device. Its tensors stand for tensors of a backing device, on which the tracer sees their ops.
#pragma once

#include <c10/core/Device.h>

namespace bide::device {

/// Installs the backend, for the rest of the process. Call it once.
void install(c10::DeviceType backing);

}  // namespace bide::device
