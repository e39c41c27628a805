// The `bide` device. Its tensors stand for tensors of a backing device, on which the tracer sees their ops.
#pragma once

#include <c10/core/Device.h>

namespace bide::device {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

/// Installs the backend, for the rest of the process. Call it once.
void install(c10::DeviceType backing);

c10::DeviceType backingType();
/// bide:1 is cuda:1. Throws if there is no such device.
c10::Device toBacking(c10::Device device);
c10::Device fromBacking(c10::Device backing);

// The parts of `install`.
void registerAllocator();
void registerForwarding();
void registerComposites();
void registerAutocast();

}  // namespace bide::device
