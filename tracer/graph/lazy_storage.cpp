#include "tracer/graph/lazy_storage.h"

#include <absl/container/flat_hash_map.h>

#include "runtime/base/memory.h"
#include "runtime/base/thread_mode.h"
#include "tracer/graph/guard_page.h"
#include "tracer/support/older_ops.h"

namespace bide {

namespace {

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

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

struct Registry {
  std::vector<LazyStorage*> idleOnCpu;
  std::vector<LazyStorage*> idleOnCuda;
  StorageSet externallyAliased;
  StorageSet inCollectives;
  StorageSet privateFiles;
  /// Those whose memory is PyTorch's own, though they cannot be resized.
  StorageSet owned;
  /// The tensors that NumPy's arrays keep, by their storages.
  absl::flat_hash_map<const c10::StorageImpl*, std::vector<WeakTensor>> borrowers;
  size_t borrowersAfterPruning = 0;
  /// With the number of running kernels that have each.
  absl::flat_hash_map<const c10::StorageImpl*, int> inUse;

  bool isLent(const c10::StorageImpl& storage) {
    auto entry = borrowers.find(&storage);
    if (entry == borrowers.end()) return false;
    while (!entry->second.empty() && entry->second.back().expired()) entry->second.pop_back();
    if (!entry->second.empty()) return true;
    borrowers.erase(entry);
    return false;
  }

  bool isInUse(const c10::StorageImpl& storage) const { return !inUse.empty() && inUse.contains(&storage); }

  std::vector<LazyStorage*>& idle(c10::DeviceType type) { return type == c10::kCPU ? idleOnCpu : idleOnCuda; }
};

Registry& registry() BIDE_NEEDS_LOCK {
  static auto* const kInstance = new Registry;
  return *kInstance;
}

}  // namespace

bool LazyStorage::canAdopt(c10::StorageImpl& storage) {
  const c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  if (isTaken(storage) || registry().isInUse(storage)) return false;
  if (data.get() == nullptr && storage.nbytes() == 0) return storage.resizable();
  // PyTorch marks memory that it lends to NumPy as not resizable, and wraps foreign and shared memory in a context.
  constexpr uintptr_t kAlignment = 64;
  return (storage.resizable() || registry().owned.contains(&storage)) && !registry().isLent(storage) &&
         data.get() != nullptr && data.get() == data.get_context() &&
         reinterpret_cast<uintptr_t>(data.get()) % kAlignment == 0 && !registry().externallyAliased.contains(&storage);
}

LazyStorage& LazyStorage::takeIdle(c10::DeviceType type) {
  std::vector<LazyStorage*>& idle = registry().idle(type);
  if (idle.empty()) idle.push_back(new LazyStorage(type));
  LazyStorage& buffer = *idle.back();
  idle.pop_back();
  return buffer;
}

void LazyStorage::prefetchIdle(c10::DeviceType type) {
  const std::vector<LazyStorage*>& idle = registry().idle(type);
  if (idle.size() < 2) return;
  __builtin_prefetch(idle.back()->context());
  __builtin_prefetch(idle.end()[-2]);
  __builtin_prefetch(&idle.end()[-2]->keepAlive);
}

LazyStorage& LazyStorage::temporary(c10::DeviceType type, int64_t bytes) {
  LazyStorage& buffer = takeIdle(type);
  buffer.bytes = bytes;
  return buffer;
}

LazyStorage& LazyStorage::standFor(c10::StorageImpl& storage, void* shownAddress) {
  c10::Device device = storage.device();
  LazyStorage& buffer = takeIdle(device.type());
  buffer.memory = std::move(storage._mutable_data_ptr_no_checks());
  buffer.bytes = static_cast<int64_t>(storage.nbytes());
  buffer.attach(storage, device, shownAddress);
  return buffer;
}

LazyStorage& LazyStorage::adopt(c10::StorageImpl& storage) {
  LazyStorage& buffer = standFor(storage, storage._mutable_data_ptr_no_checks().get());
  buffer.input = true;
  // No result may take over a file's memory.
  buffer.keepAlive =
      registry().inCollectives.contains(&storage) || registry().privateFiles.contains(buffer.memory.get_context());
  return buffer;
}

LazyStorage& LazyStorage::allocateLazily(c10::StorageImpl& storage, int64_t bytes) {
  storage.set_nbytes(static_cast<size_t>(bytes));
  return standFor(storage, pendingAddress());
}

void LazyStorage::hide(c10::StorageImpl& storage) {
  if (registry().isInUse(storage) || EagerBlock::isOpenOnAnyThread() || mayHaveOlderOps()) return;
  c10::DataPtr& shown = storage._mutable_data_ptr_no_checks();
  c10::DeleterFnPtr deleter = shown.get_deleter();
  if (shown.get() != pendingAddress()) shown = {pendingAddress(), shown.release_context(), deleter, shown.device()};
}

void LazyStorage::materialize() {
  // This may be the last slice of a file, whose storage must not go under the lock.
  if (keepAlive && registry().privateFiles.contains(memory.get_context()))
    TracerLock::dropLater(
        c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(static_cast<c10::StorageImpl*>(memory.get_context())));
  index = -1;
  known = {};
  owner.reset();
  input = written = keepAlive = false;
  detach(memory, /*isLost=*/!memory && bytes != 0);
}

void LazyStorage::reuse() { registry().idle(type_).push_back(this); }

void StoragesInUse::add(const c10::StorageImpl& storage) {
  storages_.push_back(&storage);
  ++registry().inUse[&storage];
}

StoragesInUse::~StoragesInUse() {
  if (storages_.empty()) return;
  TracerLock lock;
  for (const c10::StorageImpl* storage : storages_) {
    if (auto entry = registry().inUse.find(storage); --entry->second == 0) registry().inUse.erase(entry);
  }
}

const char* sharerOf(c10::StorageImpl& storage) {
  if (LazyStorage::of(storage) != nullptr || registry().isInUse(storage) || LazyStorage::canAdopt(storage) ||
      isSliceOfPrivateFile(storage))
    return nullptr;
  if (registry().isLent(storage)) return "a NumPy array";
  if (registry().externallyAliased.contains(&storage)) return "a library that was given its pointer";
  return "a NumPy array, a file or another process";
}

bool isReady(const at::Tensor& tensor) {
  const LazyStorage* buffer = LazyStorage::of(storageOf(tensor));
  return buffer == nullptr || (buffer->input && !buffer->written);
}

bool isPending(c10::TensorImpl& tensor) {
  TracerLock lock;
  const LazyStorage* buffer =
      tensor.has_storage() ? LazyStorage::of(*tensor.unsafe_storage().unsafeGetStorageImpl()) : nullptr;
  return buffer != nullptr && buffer->written;
}

void markAsExternallyAliased(c10::StorageImpl& storage) { registry().externallyAliased.insert(storage); }

void markAsOwned(c10::StorageImpl& storage) { registry().owned.insert(storage); }

void markAsLent(const at::Tensor& borrower) {
  c10::StorageImpl& storage = *borrower.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  Registry& all = registry();
  // Slices of a file are deferred on though the file is lent.
  if (isPrivateFile(storage)) return markAsExternallyAliased(storage);
  if (storage.resizable()) markAsOwned(storage);
  if (all.borrowers.size() > 2 * all.borrowersAfterPruning) {
    absl::erase_if(all.borrowers,
                   [](const auto& entry) { return std::ranges::all_of(entry.second, &WeakTensor::expired); });
    all.borrowersAfterPruning = all.borrowers.size();
  }
  all.isLent(storage);
  all.borrowers[&storage].emplace_back(borrower.getIntrusivePtr());
}

void markAsPrivateFile(c10::StorageImpl& storage) { registry().privateFiles.insert(storage); }

bool isPrivateFile(const c10::StorageImpl& storage) { return registry().privateFiles.contains(&storage); }

bool isSliceOfPrivateFile(c10::StorageImpl& storage) {
  // A slice's context is the storage that it was cut from.
  const void* whole = storage._mutable_data_ptr_no_checks().get_context();
  Registry& all = registry();
  return all.privateFiles.contains(whole) && !all.externallyAliased.contains(whole) &&
         !all.externallyAliased.contains(&storage) && !all.isInUse(storage) && !all.isLent(storage);
}

void markAsInCollective(c10::StorageImpl& storage) { registry().inCollectives.insert(storage); }

}  // namespace bide
