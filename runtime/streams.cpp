#include "runtime/streams.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/base/simulated_streams.h"

namespace bide {

c10::Stream currentStream(c10::Device device) {
  if (device.is_cpu()) return c10::Stream(c10::Stream::UNSAFE, c10::kCPU, simulated::currentStream());
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

void orderAfter(c10::Stream earlier, c10::Stream later) {
  if (earlier == later || earlier.device_type() != later.device_type()) return;
  if (later.device_type() == c10::kCPU) return simulated::wait(later.id(), simulated::record(earlier.id()));
  c10::Event event(later.device_type());
  event.record(earlier);
  event.block(later);
}

}  // namespace bide
