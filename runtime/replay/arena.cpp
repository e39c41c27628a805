#include "runtime/replay/arena.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StreamGuard.h>

#include <mutex>
#include <string_view>
#include <unordered_map>

#include "runtime/base/memory.h"
#include "runtime/cuda/device_graph.h"
#include "runtime/streams.h"

namespace bide {
namespace {

/// For less, it is not worth waiting for the device, as emptying the allocator's cache does.
constexpr int64_t kWorthFreeing = int64_t{64} << 20;

c10::Stream streamBeside(c10::Stream stream) {
  return stream.device_type() == c10::kCPU ? stream : gpu::createStream(stream.device());
}

}  // namespace

Arena::Arena(c10::Stream stream)
    : stream_(stream), owner_(streamBeside(stream)), captureStream_(streamBeside(stream)) {}

Arena& Arena::of(c10::Stream stream) {
  static std::mutex mutex;
  static auto* const kArenas = new std::unordered_map<c10::Stream, Arena*>;
  std::scoped_lock lock(mutex);
  Arena*& arena = (*kArenas)[stream];
  if (arena == nullptr) arena = new Arena(stream);
  return *arena;
}

bool Arena::isAvailable(c10::Device device) {
  const c10::Allocator& allocator = *allocatorFor(device.type());
  return device.is_cpu() || std::string_view(typeid(allocator).name()).find("NativeCaching") != std::string_view::npos;
}

bool Arena::hasRoomFor(c10::Device device, int64_t bytes) {
  if (device.is_cpu() || bytes < kWorthFreeing) return true;
  int64_t peak = c10::getDeviceAllocator(device.type())->getDeviceStats(device.index()).allocated_bytes[0].peak;
  return peak + bytes < gpu::totalMemory(device.index()) / 8 * 7;
}

void Arena::prepare(int64_t bytes) {
  bool grows = bytes > std::exchange(largest_, std::max(largest_, bytes));
  if (stream_.device_type() == c10::kCPU) {
    if (grows && !isLent_) memory_.clear();
    return;
  }
  if (bytes < kWorthFreeing) return;
  // A block that is large enough must not move, since other programs' graphs have its address.
  bool isHeld = !grows && borrow(bytes) != nullptr;
  c10::getDeviceAllocator(stream_.device_type())->emptyCache();
  if (isHeld) giveBack();
}

void* Arena::borrow(int64_t bytes) {
  if (isLent_.exchange(true)) return nullptr;
  try {
    c10::StreamGuard owner(owner_);
    // The host's allocator has no streams, so the simulator keeps its block.
    if (!memory_) memory_ = allocate(stream_.device(), stream_.device_type() == c10::kCPU ? largest_ : bytes);
  } catch (const c10::Error&) {
    isLent_ = false;
    return nullptr;
  }
  return memory_.get();
}

void Arena::giveBack() {
  if (stream_.device_type() != c10::kCPU) {
    try {
      // Before the allocator unmaps an expandable segment, it waits only for the segment's own stream.
      orderAfter(stream_, owner_);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device has failed, as its next use will say.
    }
    memory_.clear();
  }
  isLent_ = false;
}

}  // namespace bide
