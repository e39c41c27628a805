#include "device/storage.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "device/backing.h"
#include "device/registration.h"
#include "runtime/base/memory.h"
#include "runtime/base/thread_mode.h"

namespace bide::device {
namespace {

void dropBacking(void* context) { delete static_cast<c10::Storage*>(context); }

/// Code compares addresses to find tensors that share memory, so each storage has a range. Nothing can be read there.
void* unusedAddress(size_t bytes) {
  constexpr uintptr_t kFirst = uintptr_t{1} << 62;
  constexpr uintptr_t kAlignment = 512;
  static std::atomic<uintptr_t> used = 0;
  if (bytes == 0) return nullptr;
  return std::bit_cast<void*>(kFirst + (used.fetch_add((bytes / kAlignment + 1) * kAlignment) % kFirst));
}

c10::DataPtr pointerFor(c10::Storage backing) {
  void* address = unusedAddress(backing.nbytes());
  c10::Device device = fromBacking(backing.device());
  return {address, new c10::Storage(std::move(backing)), dropBacking, device};
}

at::Tensor bytesOf(const c10::Storage& backing) {
  return tensorOver(backing, {c10::kByte, {static_cast<int64_t>(backing.nbytes())}, {1}}, 0);
}

class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    InDeviceOp inside;
    c10::impl::ForceDispatchKeyGuard plain(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                           c10::default_excluded_set);
    c10::Device device = toBacking(c10::impl::VirtualGuardImpl(kType).getDevice());
    return pointerFor(at::empty({static_cast<int64_t>(bytes)}, c10::TensorOptions(device).dtype(c10::kByte)).storage());
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "memory of the bide device cannot be reached by its address");
  }
};

}  // namespace

void registerAllocator() { c10::SetAllocator(kType, new Allocator); }

const c10::Storage& backingOf(const c10::Storage& storage) {
  const auto* backing = storage.data_ptr().cast_context<c10::Storage>(dropBacking);
  TORCH_CHECK(backing != nullptr, "this storage claims the bide device, but its memory came from elsewhere");
  return *backing;
}

c10::Storage standInFor(c10::Storage backing) {
  auto bytes = static_cast<int64_t>(backing.nbytes());
  return storageOver(pointerFor(std::move(backing)), bytes, c10::GetAllocator(kType));
}

void followBacking(const c10::Storage& storage) {
  const c10::Storage& backing = backingOf(storage);
  if (backing.nbytes() == storage.nbytes()) return;
  storage.set_nbytes(backing.nbytes());
  storage.set_data_ptr_noswap(pointerFor(backing));
}

void resize(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard device(storage.device());
  c10::DataPtr fresh = c10::GetAllocator(kType)->allocate(bytes);
  auto kept = static_cast<int64_t>(std::min(bytes, storage.nbytes()));
  InDeviceOp inside;
  bytesOf(*fresh.cast_context<c10::Storage>(dropBacking))
      .narrow(0, 0, kept)
      .copy_(bytesOf(backingOf(storage)).narrow(0, 0, kept));
  storage.set_nbytes(bytes);
  storage.set_data_ptr_noswap(std::move(fresh));
}

}  // namespace bide::device
