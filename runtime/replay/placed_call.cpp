#include "runtime/replay/placed_call.h"

#include <c10/core/CachingDeviceAllocator.h>

#include "runtime/base/memory.h"
#include "runtime/replay/arena_layout.h"

namespace bide {

using compiler::Plan;

namespace {

/// Each graph keeps the memory that its calls' surveys did not foresee, so there must be little of it.
constexpr int64_t kMaxUnforeseenBytes = int64_t{1} << 20;

int64_t allocationsSoFar(c10::Device device) {
  return c10::getDeviceAllocator(device.type())->getDeviceStats(device.index()).allocation[0].allocated;
}

}  // namespace

Memories surveyCall(const Frame& frame, const Plan::Call& call, const std::optional<gpu::Queue>& queue,
                    std::vector<CallAllocation>& allocations) {
  Placement placement(frame.program->device.type(), {}, Placement::Rest::Watched);
  Memories results = frame.call(call, queue);
  allocations.clear();
  for (Placement::Request& request : placement.requests()) {
    auto* result = std::ranges::find(results, request.address, &c10::DataPtr::get);
    if (request.isFreed) {
      allocations.push_back({request.bytes});
    } else if (result != results.end()) {
      allocations.push_back({request.bytes, static_cast<int>(result - results.begin())});
      *result = std::exchange(request.memory, {});
    }
  }
  return results;
}

int64_t workspaceBytes(std::span<const CallAllocation> allocations) {
  int64_t total = 0;
  for (auto [bytes, result] : allocations)
    total += result == CallAllocation::kWorkspace ? ArenaLayout::align(bytes) : 0;
  return total;
}

PlacedCall::PlacedCall(std::span<const CallAllocation> allocations, std::span<void* const> targets, char* workspace)
    : targets(targets.begin(), targets.end()) {
  for (auto [bytes, result] : allocations) {
    places.push_back({bytes, result == CallAllocation::kWorkspace ? workspace : targets[result]});
    if (result == CallAllocation::kWorkspace && workspace != nullptr) workspace += ArenaLayout::align(bytes);
  }
}

Memories PlacedCall::run(const Frame& frame, const Plan::Call& call, const std::optional<gpu::Queue>& queue,
                         std::vector<c10::DataPtr>* held) const {
  c10::Device device = frame.program->device;
  auto bytesOf = [&](size_t result) { return frame.bytesOf(call.results[result].buffer); };
  int64_t expectedAllocations = held != nullptr ? allocationsSoFar(device) : 0;
  Placement placement(device.type(), places, held != nullptr ? Placement::Rest::Held : Placement::Rest::Untouched);
  Memories results = frame.call(call, queue);
  placement.withdrawPlaces();
  // One that lies in another's place is moved away before anything is written there.
  for (size_t i = 0; i < results.size(); ++i) {
    const Placement::Request* request = placement.find(results[i].get());
    if (request == nullptr || !request->isPlaced || request->address == targets[i]) continue;
    c10::DataPtr moved = allocate(device, bytesOf(i));
    copyBytes(moved.get(), results[i].get(), bytesOf(i), queue);
    results[i] = std::move(moved);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (targets[i] == nullptr) continue;
    if (results[i].get() != targets[i]) copyBytes(targets[i], results[i].get(), bytesOf(i), queue);
    results[i].clear();
  }
  int64_t unforeseen = 0;
  for (Placement::Request& request : placement.requests()) {
    TORCH_CHECK(request.isFreed || !request.isPlaced, "bide: an eager kernel kept memory that was only lent to it");
    expectedAllocations += request.isPlaced ? 0 : 1;
    if (held == nullptr || !request.isFreed || request.isPlaced) continue;
    unforeseen += request.bytes;
    held->push_back(std::move(request.memory));
  }
  if (held != nullptr) {
    TORCH_CHECK(unforeseen <= kMaxUnforeseenBytes, "it allocates otherwise than it did before");
    TORCH_CHECK(allocationsSoFar(device) == expectedAllocations, "it allocates in a way that cannot be followed");
  }
  return results;
}

}  // namespace bide
