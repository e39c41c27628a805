#include "device/backing.h"

#include <c10/core/impl/VirtualGuardImpl.h>

namespace bide::device {
namespace {

c10::DeviceType backing = c10::kCPU;

}  // namespace

void setBackingType(c10::DeviceType type) { backing = type; }

c10::DeviceIndex countDevices() {
  return backing == c10::kCUDA ? c10::impl::VirtualGuardImpl(c10::kCUDA).deviceCount() : c10::DeviceIndex{1};
}

c10::DeviceType backingType() { return backing; }

c10::Device toBacking(c10::Device device) {
  TORCH_CHECK(device.index() < countDevices(), "there is no device ", device, ": the last is ",
              c10::Device(kType, static_cast<c10::DeviceIndex>(countDevices() - 1)));
  return backing == c10::kCUDA ? c10::Device(c10::kCUDA, device.index()) : c10::kCPU;
}

c10::Device fromBacking(c10::Device backing) { return {kType, std::max<c10::DeviceIndex>(backing.index(), 0)}; }

}  // namespace bide::device
