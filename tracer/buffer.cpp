#include "tracer/buffer.h"

#include <c10/core/CPUAllocator.h>

#include "runtime/memory.h"
#include "tracer/private_access.h"
#include "tracer/stray_reads.h"
#include "tracer/tracer.h"

namespace bide {

namespace cow = c10::impl::cow;

BIDE_EXPOSE_MEMBER(referenceCount, cow::COWDeleterContext, refcount_);

namespace {

/// The context's count while a storage holds it. It drops by one when the storage lets go, and by one for each
/// `data_ptr()` that is on its way to `allocate`. It must never reach zero, where PyTorch would delete the context.
constexpr int64_t kHeld = 1 << 20;

WeakStorage weakReference(c10::StorageImpl& storage) {
  // Not by way of a strong reference, which may take the GIL.
  return WeakStorage::reclaim(c10::raw::intrusive_ptr::make_weak(&storage));
}

/// Forgets a storage some time after it has gone.
class StorageSet {
 public:
  bool contains(const void* storage) const { return !members_.empty() && members_.contains(storage); }

  void insert(c10::StorageImpl& storage) {
    members_.try_emplace(&storage, weakReference(storage));
    if (members_.size() <= 2 * sizeAfterPruning_) return;
    absl::erase_if(members_, [](const auto& entry) { return entry.second.expired(); });
    sizeAfterPruning_ = members_.size();
  }

 private:
  absl::flat_hash_map<const void*, WeakStorage> members_;
  size_t sizeAfterPruning_ = 0;
};

struct Registry {
  std::vector<Buffer*> idleOnCpu;
  std::vector<Buffer*> idleOnCuda;
  StorageSet lent;
  StorageSet inCollectives;
  StorageSet privateFiles;

  std::vector<Buffer*>& idle(c10::DeviceType type) { return type == c10::kCPU ? idleOnCpu : idleOnCuda; }
};

Registry& registry() {
  static auto* const kInstance = new Registry;
  return *kInstance;
}

/// Set between the two calls with which PyTorch believes that it copies a storage.
constinit thread_local bool handedBack = false;

}  // namespace

Buffer::Buffer(c10::DeviceType type)
    : type_(type), context_(new cow::COWDeleterContext({nullptr, c10::detail::deleteNothing})) {}

Buffer* Buffer::of(c10::StorageImpl& storage) {
  const c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  if (data.get_deleter() != cow::cow_deleter) return nullptr;
  c10::Allocator* allocator = storage.allocator();
  if (allocator == nullptr || typeid(*allocator) != typeid(Buffer)) return nullptr;
  auto* buffer = static_cast<Buffer*>(allocator);
  return buffer->context_ == data.get_context() ? buffer : nullptr;
}

bool Buffer::canAdopt(c10::StorageImpl& storage) {
  const c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  if (data.get() == nullptr && storage.nbytes() == 0) return storage.resizable();
  // PyTorch marks memory that it lends to NumPy as not resizable, and wraps foreign and shared memory in a context.
  constexpr uintptr_t kAlignment = 64;
  return storage.resizable() && data.get() != nullptr && data.get() == data.get_context() &&
         reinterpret_cast<uintptr_t>(data.get()) % kAlignment == 0 && !registry().lent.contains(&storage);
}

Buffer& Buffer::takeIdle(c10::DeviceType type) {
  std::vector<Buffer*>& idle = registry().idle(type);
  if (idle.empty()) idle.push_back(new Buffer(type));
  Buffer& buffer = *idle.back();
  idle.pop_back();
  return buffer;
}

Buffer& Buffer::temporary(c10::DeviceType type, int64_t bytes) {
  Buffer& buffer = takeIdle(type);
  buffer.bytes = bytes;
  referenceCount(*buffer.context_) = kHeld - 1;
  return buffer;
}

Buffer& Buffer::attach(c10::StorageImpl& storage, void* shownAddress) {
  c10::Device device = storage.device();
  Buffer& buffer = takeIdle(device.type());
  buffer.memory = std::move(storage._mutable_data_ptr_no_checks());
  buffer.bytes = static_cast<int64_t>(storage.nbytes());
  buffer.storage_ = weakReference(storage);
  buffer.allocator_ = storage.allocator();
  referenceCount(*buffer.context_) = kHeld;
  storage.set_allocator(&buffer);
  storage.set_data_ptr_noswap({shownAddress, buffer.context_, cow::cow_deleter, device});
  return buffer;
}

Buffer& Buffer::adopt(c10::StorageImpl& storage) {
  Buffer& buffer = attach(storage, storage._mutable_data_ptr_no_checks().get());
  buffer.input = true;
  // No result may take over a file's memory.
  buffer.lingers =
      registry().inCollectives.contains(&storage) || registry().privateFiles.contains(buffer.memory.get_context());
  return buffer;
}

Buffer& Buffer::promise(c10::StorageImpl& storage, int64_t bytes) {
  storage.set_nbytes(static_cast<size_t>(bytes));
  return attach(storage, pendingAddress());
}

bool Buffer::isLive() const {
  if (referenceCount(*context_) == kHeld) return true;
  return !storage_.expired() && of(*storage_._unsafe_get_target()) == this;
}

void Buffer::hide(c10::StorageImpl& storage) {
  c10::DataPtr& shown = storage._mutable_data_ptr_no_checks();
  if (shown.get() != pendingAddress())
    shown = {pendingAddress(), shown.release_context(), cow::cow_deleter, shown.device()};
}

void Buffer::settle() {
  c10::intrusive_ptr<c10::StorageImpl> storage = storage_.lock();
  if (storage && of(*storage) == this) {
    c10::DataPtr& shown = storage->_mutable_data_ptr_no_checks();
    c10::Device device = shown.device();
    bool lost = !memory && bytes != 0;
    shown.release_context();
    memory.unsafe_set_device(device);
    storage->set_data_ptr_noswap(std::exchange(memory, {}));
    if (lost)
      storage->release_data_and_set_meta_custom_data_ptr_error_msg_("bide: there was no memory for this tensor");
    waiting_ = kHeld - referenceCount(*context_);
  }
  if (storage && storage->allocator() == this) storage->set_allocator(allocator_);
  if (storage) TracerLock::dropLater(std::move(storage));
  if (lingers && registry().privateFiles.contains(memory.get_context()))
    TracerLock::dropLater(
        c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(static_cast<c10::StorageImpl*>(memory.get_context())));
  memory = {};
  index = -1;
  input = written = lingers = false;
  if (waiting_ == 0) recycle();
}

void Buffer::recycle() {
  // A storage that is being destroyed on another thread has yet to let go of the context.
  bool dying = storage_.expired() && referenceCount(*context_) == kHeld;
  if (dying) context_ = new cow::COWDeleterContext({nullptr, c10::detail::deleteNothing});
  storage_.reset();
  registry().idle(type_).push_back(this);
}

c10::DataPtr Buffer::allocate(size_t bytes) {
  TracerLock lock;
  WeakStorage storage = storage_;
  if (waiting_ == 0 && !storage.expired()) Tracer::get().settle(*this, {"raw memory was accessed"});
  // Storages also ask their allocator for memory when they are resized or cloned.
  if (waiting_ == 0) return allocatorFor(type_)->allocate(bytes);
  if (--waiting_ == 0) recycle();
  Tracer::get().errors().raiseFor(storage._unsafe_get_target());
  // PyTorch puts this in place of the storage's pointer, which it abandons without freeing.
  const c10::DataPtr& settled = storage._unsafe_get_target()->data_ptr();
  handedBack = true;
  return {settled.get(), settled.get_context(), settled.get_deleter(), settled.device()};
}

void Buffer::copy_data(void* to, const void* from, size_t bytes) const {
  if (!std::exchange(handedBack, false)) allocatorFor(type_)->copy_data(to, from, bytes);
}

void markAsLent(c10::StorageImpl& storage) { registry().lent.insert(storage); }

void markAsPrivateFile(c10::StorageImpl& storage) { registry().privateFiles.insert(storage); }

bool isPrivateFile(const c10::StorageImpl& storage) { return registry().privateFiles.contains(&storage); }

bool isSliceOfPrivateFile(c10::StorageImpl& storage) {
  // A slice's context is the storage that it was cut from.
  const void* whole = storage._mutable_data_ptr_no_checks().get_context();
  const Registry& all = registry();
  return all.privateFiles.contains(whole) && !all.lent.contains(whole) && !all.lent.contains(&storage);
}

void markAsInCollective(c10::StorageImpl& storage) { registry().inCollectives.insert(storage); }

}  // namespace bide
