#include "tracer/graph/storage_hook.h"

#include <thread>

#include "runtime/base/memory.h"
#include "runtime/base/private_access.h"

namespace bide {
namespace {

/// The context's count while a storage holds it. It drops by one when the storage lets go and, under copy-on-write, by
/// one for each `data_ptr()` that is on its way to `allocate`. At zero, PyTorch would delete the context.
constexpr int64_t kHeld = 1 << 20;

/// Set between the two calls with which PyTorch believes that it copies a storage.
constinit thread_local bool handedBack = false;

constinit StorageObserver* observer = nullptr;
constinit std::atomic<const std::type_info*> hookType = nullptr;

}  // namespace

#if __has_include(<c10/core/StorageMaterializer.h>)

namespace {

struct Context {
  StorageHook* hook;
  std::atomic<int64_t> count = 0;
};

void letGo(void* context) { --static_cast<Context*>(context)->count; }

}  // namespace

c10::DeleterFnPtr StorageHook::deleter() { return letGo; }
void* StorageHook::newContext() { return new Context{this}; }
std::atomic<int64_t>& StorageHook::count() const { return static_cast<Context*>(context_)->count; }
bool StorageHook::isTaken(c10::StorageImpl& storage) { return storage.has_materializer(); }

StorageHook* StorageHook::of(c10::StorageImpl& storage) {
  auto* context = storage._mutable_data_ptr_no_checks().cast_context<Context>(letGo);
  return context != nullptr ? context->hook : nullptr;
}

void StorageHook::arm(c10::StorageImpl& storage) {
  storage.set_materializer([](c10::StorageImpl* accessed) {
    TracerLock lock;
    if (StorageHook* hook = of(*accessed)) observer->onAccess(*hook);
    observer->beforeRead(*accessed);
  });
}

void StorageHook::disarm(c10::StorageImpl& storage) { storage.clear_materializer(); }

#else

using Context = c10::impl::cow::COWDeleterContext;
BIDE_EXPOSE_MEMBER(referenceCount, Context, refcount_);

c10::DeleterFnPtr StorageHook::deleter() { return c10::impl::cow::cow_deleter; }
void* StorageHook::newContext() { return new Context({nullptr, c10::detail::deleteNothing}); }
std::atomic<int64_t>& StorageHook::count() const { return referenceCount(*static_cast<Context*>(context_)); }
bool StorageHook::isTaken(c10::StorageImpl& storage) {
  return storage._mutable_data_ptr_no_checks().get_deleter() == deleter();
}

StorageHook* StorageHook::of(c10::StorageImpl& storage) {
  const c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  if (data.get_deleter() != deleter()) return nullptr;
  c10::Allocator* allocator = storage.allocator();
  if (allocator == nullptr || &typeid(*allocator) != hookType) return nullptr;
  auto* hook = static_cast<StorageHook*>(allocator);
  return hook->context_ == data.get_context() ? hook : nullptr;
}

void StorageHook::arm(c10::StorageImpl& /*storage*/) {}
void StorageHook::disarm(c10::StorageImpl& /*storage*/) {}

#endif

void StorageHook::setObserver(StorageObserver& installed) { observer = &installed; }

StorageHook::StorageHook(c10::DeviceType type, const std::type_info& subclass) : type_(type), context_(newContext()) {
  hookType = &subclass;
}

bool StorageHook::isLive() const {
  return count() == kHeld || (!storage_.expired() && of(*storage_._unsafe_get_target()) == this);
}

void StorageHook::attach(c10::StorageImpl& storage, c10::Device device, void* address) {
  storage_ = weakReference(storage);
  count() = kHeld;
  allocator_ = storage.allocator();
  storage.set_allocator(this);
  storage.set_data_ptr_noswap({address, context_, deleter(), device});
  arm(storage);
}

void StorageHook::detach(c10::DataPtr& memory, bool isLost) {
  c10::intrusive_ptr<c10::StorageImpl> storage = storage_.lock();
  if (storage && of(*storage) == this) {
    c10::DataPtr& shown = storage->_mutable_data_ptr_no_checks();
    memory.unsafe_set_device(shown.device());
    shown.release_context();
    storage->set_data_ptr_noswap(std::move(memory));
    disarm(*storage);
    if (isLost)
      storage->release_data_and_set_meta_custom_data_ptr_error_msg_("bide: there was no memory for this tensor");
    waiting_ = kHeld - count();
  }
  memory = {};
  if (storage && storage->allocator() == this) storage->set_allocator(allocator_);
  if (waiting_ == 0) recycle();
  if (storage) TracerLock::dropLater(std::move(storage));
}

void StorageHook::abandon(c10::StorageImpl& storage) {
  storage.set_data_ptr_noswap({nullptr, storage.device()});
  disarm(storage);
  storage.set_allocator(allocator_);
  storage.set_nbytes(0);
}

void StorageHook::recycle() {
  // A storage that is being destroyed on another thread has yet to let go of the context.
  if (storage_.expired() && count() == kHeld) context_ = newContext();
  count() = kHeld - 1;
  storage_.reset();
  reuse();
}

c10::DataPtr StorageHook::allocate(size_t bytes) {
  TracerLock lock;
  WeakStorage storage = storage_;
  if (waiting_ == 0 && !storage.expired()) observer->onAccess(*this);
  // Storages also ask their allocator for memory when they are resized or cloned.
  if (waiting_ == 0) return allocatorFor(type_)->allocate(bytes);
  if (--waiting_ == 0) recycle();
  c10::StorageImpl& accessed = *storage._unsafe_get_target();
  // Another thread may have given it to a graph again while this one waited for the lock.
  if (StorageHook* hook = of(accessed)) observer->onAccess(*hook);
  observer->beforeRead(accessed);
  // PyTorch will put the result in place of the storage's pointer, without the lock. Until then the storage owns
  // nothing, which keeps graphs from adopting it, and other callers from taking it too.
  while (accessed.data() != nullptr && accessed.data_ptr().get_context() == nullptr) std::this_thread::yield();
  c10::DataPtr& shown = accessed._mutable_data_ptr_no_checks();
  c10::DeleterFnPtr deleter = shown.get_deleter();
  handedBack = true;
  return {shown.get(), shown.release_context(), deleter, shown.device()};
}

void StorageHook::copy_data(void* to, const void* from, size_t bytes) const {
  if (!std::exchange(handedBack, false)) allocatorFor(type_)->copy_data(to, from, bytes);
}

}  // namespace bide
