#include "device/device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "device/backing.h"
#include "device/registration.h"
#include "device/storage.h"
#include "runtime/base/thread_mode.h"
#include "tracer/scope.h"

namespace bide::device {
namespace {

bool isOnCuda() { return backingType() == c10::kCUDA; }
c10::impl::VirtualGuardImpl cuda() { return {c10::kCUDA}; }
void awaitAll() { sync(/*wait=*/true, "the device was awaited"); }

/// There is one stream, so events have nothing to order.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return countDevices(); }
  c10::Device getDevice() const override { return fromBacking(isOnCuda() ? cuda().getDevice() : c10::kCPU); }

  void setDevice(c10::Device device) const override {
    c10::Device real = toBacking(device);
    if (isOnCuda()) cuda().setDevice(real);
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (isOnCuda()) cuda().uncheckedSetDevice({c10::kCUDA, device.index()});
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return getStream(stream.device()); }

  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return finished(); }
  bool queryStream(const c10::Stream& /*stream*/) const override { return finished(); }
  void synchronizeEvent(void* /*event*/) const override { awaitAll(); }
  void synchronizeStream(const c10::Stream& /*stream*/) const override { awaitAll(); }
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override { awaitAll(); }

 private:
  /// Pending work would never finish for one who only polls.
  static bool finished() {
    awaitAll();
    return true;
  }
};

/// Generators are the backing device's own, so that a seed gives the numbers that it gives there.
class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex device) const override {
    return !isOnCuda() || real().hasPrimaryContext(device);
  }
  c10::DeviceIndex deviceCount() const override { return countDevices(); }
  c10::DeviceIndex getCurrentDevice() const override { return guard_.getDevice().index(); }
  void setCurrentDevice(c10::DeviceIndex device) const override { guard_.setDevice({kType, device}); }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override { return exchangeDevice(device); }

  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return device < 0 ? device : guard_.exchangeDevice({kType, device}).index();
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return at::globalContext().defaultGenerator(toBacking({kType, device}));
  }

  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return isOnCuda() ? real().getNewGenerator(device) : at::detail::createCPUGenerator();
  }

  bool isPinnedPtr(const void* data) const override { return isOnCuda() && real().isPinnedPtr(data); }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    return isOnCuda() ? real().getPinnedMemoryAllocator() : c10::GetDefaultCPUAllocator();
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override { resize(storage, bytes); }

 private:
  static const at::AcceleratorHooksInterface& real() { return at::detail::getCUDAHooks(); }

  Guard guard_;
};

}  // namespace

void install(c10::DeviceType type) {
  setBackingType(type);
  noteBideDevice();
  c10::impl::DeviceGuardImplRegistrar registrar(kType, new Guard);  // NOLINT(bugprone-unused-raii)
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  registerAllocator();
  registerComposites();
  registerForwarding();
  registerAutocast();
}

}  // namespace bide::device
