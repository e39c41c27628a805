#include "runtime/base/placement.h"

#include <absl/container/flat_hash_map.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <array>
#include <bit>
#include <mutex>

#include "runtime/base/memory.h"

namespace bide {
namespace {

constinit thread_local Placement* active = nullptr;

/// PyTorch has no hook for allocations, and its CUDA allocator cannot be wrapped once it is in use. So the allocator
/// gets a copy of its virtual table, as the Itanium ABI lays that out, with two entries replaced.
struct VirtualTable {
  /// More than any allocator has.
  static constexpr size_t kEntries = 96;
  /// The offset to the top, and the type.
  static constexpr size_t kHeader = 2;

  void* const* original;
  std::array<void*, kHeader + kEntries> words;
};

template <typename Method>
size_t entryOf(Method method) {
  return std::bit_cast<std::array<size_t, 2>>(method)[0] / sizeof(void*);
}

void**& entriesOf(const c10::Allocator* allocator) {
  return *reinterpret_cast<void***>(const_cast<c10::Allocator*>(allocator));
}

template <typename Function, typename Method>
Function* originalOf(const c10::Allocator* allocator, Method method) {
  const auto* table = reinterpret_cast<const VirtualTable*>(entriesOf(allocator) - VirtualTable::kHeader - 1);
  return reinterpret_cast<Function*>(table->original[entryOf(method)]);
}

[[clang::no_sanitize("address")]] void interpose(c10::Allocator* allocator, void* allocate, void* rawDeleter) {
  void**& entries = entriesOf(allocator);
  if (entries[entryOf(&c10::Allocator::allocate)] == allocate) return;
  auto* table = new VirtualTable{.original = entries};
  void* const volatile* words = entries - VirtualTable::kHeader;
  for (size_t i = 0; i < table->words.size(); ++i) table->words[i] = words[i];
  void** copied = table->words.data() + VirtualTable::kHeader;
  copied[entryOf(&c10::Allocator::allocate)] = allocate;
  copied[entryOf(&c10::Allocator::raw_deleter)] = rawDeleter;
  std::atomic_ref(entries).store(copied);
}

/// Memory that a library has kept, such as cuBLAS's workspace.
struct KeptMemory {
  std::mutex mutex;
  absl::flat_hash_map<void*, std::pair<c10::DeleterFnPtr, void*>> deleters;
  std::atomic<int64_t> freed = 0;
};

KeptMemory& kept() {
  static auto* const kInstance = new KeptMemory;
  return *kInstance;
}

}  // namespace

Placement::Placement(c10::DeviceType type, std::span<const Place> places, Rest rest)
    : allocator_(allocatorFor(type)),
      device_(type == c10::kCPU ? c10::Device(type) : c10::impl::VirtualGuardImpl(type).getDevice()),
      places_(places),
      rest_(rest) {
  interpose(allocator_, reinterpret_cast<void*>(&allocate), reinterpret_cast<void*>(&rawDeleter));
  active = this;
}

Placement::~Placement() {
  active = nullptr;
  for (Request& request : requests_) {
    if (request.isFreed || !request.memory) continue;
    std::scoped_lock lock(kept().mutex);
    kept().deleters[request.address] = {request.memory.get_deleter(), request.memory.release_context()};
  }
}

Placement::Request* Placement::find(const void* address) {
  auto* found = std::ranges::find_if(
      requests_, [&](const Request& request) { return request.address == address && !request.isFreed; });
  return found != requests_.end() ? found : nullptr;
}

int64_t Placement::keptMemoryFreed() { return kept().freed; }

[[clang::no_sanitize("function")]] c10::DataPtr Placement::allocate(c10::Allocator* allocator, size_t bytes) {
  auto* original = originalOf<c10::DataPtr(c10::Allocator*, size_t)>(allocator, &c10::Allocator::allocate);
  Placement* self = active;
  if (self == nullptr || self->allocator_ != allocator || bytes == 0) return original(allocator, bytes);
  void* address = nullptr;
  if (!self->places_.empty() && std::cmp_equal(self->places_.front().bytes, bytes)) {
    address = self->places_.front().address;
    self->places_ = self->places_.subspan(1);
  }
  c10::DataPtr memory = address == nullptr ? original(allocator, bytes) : c10::DataPtr();
  if (address == nullptr && self->rest_ == Rest::Untouched) return memory;
  bool isPlaced = address != nullptr;
  if (!isPlaced) address = memory.get();
  self->requests_.push_back({static_cast<int64_t>(bytes), address, isPlaced, false, std::move(memory)});
  return {address, address, &release, self->device_};
}

[[clang::no_sanitize("function")]] c10::DeleterFnPtr Placement::rawDeleter(const c10::Allocator* allocator) {
  static constexpr auto kOriginal = [](const c10::Allocator* of) __attribute__((no_sanitize("function"))) {
    return originalOf<c10::DeleterFnPtr(const c10::Allocator*)>(of, &c10::Allocator::raw_deleter)(of);
  };
  if (active == nullptr || active->allocator_ != allocator) return kOriginal(allocator);
  return [](void* address) {
    active->find(address) != nullptr ? release(address) : kOriginal(active->allocator_)(address);
  };
}

void Placement::release(void* address) {
  if (Request* request = active != nullptr ? active->find(address) : nullptr) {
    request->isFreed = true;
    if (active->rest_ != Rest::Held) request->memory.clear();
    return;
  }
  std::unique_lock lock(kept().mutex);
  auto entry = kept().deleters.extract(address);
  lock.unlock();
  if (!entry) return;
  ++kept().freed;
  entry.mapped().first(entry.mapped().second);
}

}  // namespace bide
