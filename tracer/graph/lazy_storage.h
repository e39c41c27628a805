// The record behind a storage that pending ops use.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include "tracer/graph/storage_hook.h"

namespace bide {

/// What spares a read of a storage on a GPU the wait for the whole stream. It holds until the storage is written.
struct KnownContents {
  static constexpr int64_t kMaxBytesOnHost = int64_t{256} << 10;

  bool any() const { return finished || onHost.defined(); }

  /// It follows the last write.
  std::shared_ptr<c10::Event> finished;
  /// A tensor whose storage is a copy.
  at::Tensor onHost;
};

class LazyStorage final : public StorageHook {
 public:
  /// The record behind a storage, if it has one.
  static LazyStorage* of(c10::StorageImpl& storage) { return static_cast<LazyStorage*>(StorageHook::of(storage)); }
  /// Whether only PyTorch can reach a storage's memory, and it came from the standard allocator.
  static bool canAdopt(c10::StorageImpl& storage) BIDE_NEEDS_LOCK;
  /// Takes the memory of such a storage, which stays readable until `hide`.
  static LazyStorage& adopt(c10::StorageImpl& storage) BIDE_NEEDS_LOCK;
  /// Gives a storage that has no memory a size, and no memory yet.
  static LazyStorage& allocateLazily(c10::StorageImpl& storage, int64_t bytes) BIDE_NEEDS_LOCK;

  /// A buffer that no storage stands for.
  static LazyStorage& temporary(c10::DeviceType type, int64_t bytes) BIDE_NEEDS_LOCK;

  static void prefetchIdle(c10::DeviceType type) BIDE_NEEDS_LOCK;

  /// Makes the memory unreadable, since a pending op writes it, unless another thread may be about to read it.
  void hide(c10::StorageImpl& storage) BIDE_NEEDS_LOCK;
  /// Hands the memory to the storage, which is an ordinary one again, and ends the record.
  void materialize() BIDE_NEEDS_LOCK;
  int64_t elements() const { return bytes / static_cast<int64_t>(c10::elementSize(dtype)); }

  c10::DataPtr memory;
  int64_t bytes = 0;
  /// Its number among the pending graph's buffers, or -1 until an op uses it.
  int index = -1;
  /// As the graph first used it. Complex numbers count as pairs.
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  bool input = false;
  bool written = false;
  /// It counts as live in any case. If another thread lets go of it, the program then does not depend on timing.
  bool keepAlive = false;
  /// While there is any, the record outlasts the graph, so as to see the next write. It is then said to be watched.
  KnownContents known;
  /// The stream that eager would have allocated it for, if that is not the graph's.
  std::optional<c10::Stream> owner;

 private:
  explicit LazyStorage(c10::DeviceType type) : StorageHook(type, typeid(LazyStorage)) {}
  static LazyStorage& takeIdle(c10::DeviceType type) BIDE_NEEDS_LOCK;
  static LazyStorage& standFor(c10::StorageImpl& storage, void* shownAddress) BIDE_NEEDS_LOCK;
  void reuse() override BIDE_NEEDS_LOCK;
};

/// Keeps the storages of an eager kernel out of graphs while it runs without the lock.
class StoragesInUse {
 public:
  StoragesInUse() = default;
  /// Takes the lock.
  ~StoragesInUse();
  StoragesInUse(const StoragesInUse&) = delete;
  StoragesInUse& operator=(const StoragesInUse&) = delete;

  void add(const c10::StorageImpl& storage) BIDE_NEEDS_LOCK;

 private:
  c10::SmallVector<const c10::StorageImpl*, 8> storages_;
};

/// Who else can reach a storage's memory, so that it cannot join a graph. Null if nobody is known to.
const char* sharerOf(c10::StorageImpl& storage) BIDE_NEEDS_LOCK;

/// Whether no pending op writes the tensor, so that its memory has its values.
bool isReady(const at::Tensor& tensor);

/// Whether an op that writes the tensor is pending. Takes the lock.
bool isPending(c10::TensorImpl& tensor);

/// Says that code outside PyTorch has a pointer to this storage's memory, so that ops on it are never deferred.
void markAsExternallyAliased(c10::StorageImpl& storage) BIDE_NEEDS_LOCK;
/// Says that PyTorch has allocated a storage's memory, as `torch.load` does, though the storage cannot be resized.
void markAsOwned(c10::StorageImpl& storage) BIDE_NEEDS_LOCK;
/// Says that code outside PyTorch has a pointer to a tensor's memory for as long as this very tensor lives.
void markAsLent(const at::Tensor& borrower) BIDE_NEEDS_LOCK;
/// Says that a storage maps a file for this process alone, as loaders of weights do. Ops on its slices are deferred,
/// though they may be unaligned, so the caller has to mark it as externally aliased if two slices overlap.
void markAsPrivateFile(c10::StorageImpl& storage) BIDE_NEEDS_LOCK;
bool isPrivateFile(const c10::StorageImpl& storage) BIDE_NEEDS_LOCK;
bool isSliceOfPrivateFile(c10::StorageImpl& storage) BIDE_NEEDS_LOCK;
/// Says that a collective's worker has had the storage, so that its buffers are kept alive.
void markAsInCollective(c10::StorageImpl& storage) BIDE_NEEDS_LOCK;

}  // namespace bide
