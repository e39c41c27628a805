// How much memory a device has.
#pragma once

#include <c10/core/Device.h>

namespace bide {

/// In bytes, whether free or not.
int64_t capacityOf(c10::Device device);
/// A request that the device could never meet must not be deferred, so that it fails at the call.
bool couldFit(int64_t bytes, c10::Device device);

}  // namespace bide
