// How the `bide` device's numbers map to those of the device that backs it.
#pragma once

#include <c10/core/Device.h>

namespace bide::device {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

void setBackingType(c10::DeviceType type);
c10::DeviceIndex countDevices();
c10::DeviceType backingType();
/// bide:1 is cuda:1. Throws if there is no such device.
c10::Device toBacking(c10::Device device);
c10::Device fromBacking(c10::Device backing);

}  // namespace bide::device
