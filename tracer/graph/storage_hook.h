// The one place that depends on how PyTorch lets `data_ptr()` be hooked. Newer releases have a materializer for that.
// In older ones the storage looks copy-on-write. In both the hook is the storage's allocator, which gets asked for the
// copy, and for the memory of a storage that grows.
#pragma once

#include <c10/core/Storage.h>
#include "tracer/support/lock.h"

namespace bide {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

/// Not by way of a strong reference, which may take the GIL.
inline WeakStorage weakReference(c10::StorageImpl& storage) {
  return WeakStorage::reclaim(c10::raw::intrusive_ptr::make_weak(&storage));
}

class StorageHook;

/// Hears, with the lock held, of each `data_ptr()` on a hooked storage.
class StorageObserver {
 public:
  /// Has to give the storage its contents, which detaches the hook.
  virtual void onAccess(StorageHook& hook) BIDE_NEEDS_LOCK = 0;
  /// Called after that, and may throw.
  virtual void beforeRead(const c10::StorageImpl& storage) BIDE_NEEDS_LOCK = 0;

 protected:
  ~StorageObserver() = default;
};

/// Hooks are reused and never freed, since PyTorch may keep a pointer to an allocator. All but `of` need the lock.
class StorageHook : public c10::Allocator {
 public:
  /// Call it once, before any hook is attached.
  static void setObserver(StorageObserver& observer);
  static StorageHook* of(c10::StorageImpl& storage);
  /// Whether a storage has somebody else's hook.
  static bool isTaken(c10::StorageImpl& storage);

  /// Whether the storage still exists, and still stands for this.
  bool isLive() const;
  const WeakStorage& storage() const { return storage_; }

  /// Leaves the storage ordinary and empty. To this hook, that is as if the storage had gone.
  void abandon(c10::StorageImpl& storage);

  c10::DataPtr allocate(size_t bytes) override;
  void copy_data(void* to, const void* from, size_t bytes) const override;

 protected:
  /// All hooks are of one `subclass`, by which they are told from other allocators.
  StorageHook(c10::DeviceType type, const std::type_info& subclass);

  /// The storage must have given up its memory. It shows `address` instead.
  void attach(c10::StorageImpl& storage, c10::Device device, void* address);
  /// Gives the memory to the storage, if that is live, and leads to `reuse`.
  void detach(c10::DataPtr& memory, bool isLost) BIDE_NEEDS_LOCK;

  const void* context() const { return context_; }

  /// Called once PyTorch is done with this hook.
  virtual void reuse() BIDE_NEEDS_LOCK = 0;

  c10::DeviceType type_;

 private:
  static c10::DeleterFnPtr deleter();
  /// What the storage's pointer owns. Its count tells when the storage lets go.
  void* newContext();
  std::atomic<int64_t>& count() const;
  void recycle() BIDE_NEEDS_LOCK;
  static void arm(c10::StorageImpl& storage);
  static void disarm(c10::StorageImpl& storage);

  void* context_;
  WeakStorage storage_{c10::intrusive_ptr<c10::StorageImpl>()};
  c10::Allocator* allocator_ = nullptr;
  /// Under copy-on-write, the calls of `data_ptr()` that were under way at `detach`.
  int64_t waiting_ = 0;
};

}  // namespace bide
