#include "runtime/streams.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>
#include <unordered_map>

#include "runtime/base/simulated_streams.h"
#include "runtime/cuda/device_graph.h"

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

std::shared_ptr<c10::Event> recordEvent(c10::Stream stream) {
  if (stream.device_type() == c10::kCPU) return nullptr;
  auto event = std::make_shared<c10::Event>(stream.device_type());
  event->record(stream);
  return event;
}

c10::Stream readingStream(c10::Device device) {
  static std::mutex mutex;
  static auto* const kStreams = new std::unordered_map<c10::Device, c10::Stream>;
  std::scoped_lock lock(mutex);
  if (!kStreams->contains(device)) kStreams->emplace(device, gpu::createStream(device));
  return kStreams->at(device);
}

}  // namespace bide
