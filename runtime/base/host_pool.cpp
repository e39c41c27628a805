#include "runtime/base/host_pool.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <malloc.h>
#include <pthread.h>

#include <list>
#include <map>
#include "runtime/base/mutex.h"

namespace bide {
namespace {

constexpr size_t kMinPooled = size_t{64} << 10;
/// What stays cached between scopes, so that a scope round each step finds its blocks again.
constexpr size_t kIdleBytes = size_t{256} << 20;
/// A block may be this much larger than the request that it serves.
constexpr size_t kSlackDivisor = 8;

/// Blocks are the default allocator's and carry no header, so either allocator can free the other's.
class HostPool final : public c10::Allocator {
 public:
  static HostPool& get() {
    static auto* const kInstance = new HostPool;
    return *kInstance;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kMinPooled) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    void* block = take(bytes);
    if (block == nullptr) {
      block = allocateFresh(bytes);
    } else {
      c10::profiledCPUMemoryReporter().New(block, bytes);
    }
    noteInUse(malloc_usable_size(block));
    return {block, block, &release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  void setOpen(bool open) {
    MutexLock lock(mutex_);
    open_ = open;
    if (!open) trim(kIdleBytes);
  }

  void empty() {
    MutexLock lock(mutex_);
    trim(0);
    peak_ = inUse_;
  }

  HostPoolStats stats() {
    MutexLock lock(mutex_);
    return {static_cast<int64_t>(inUse_), static_cast<int64_t>(recentPeak_), static_cast<int64_t>(cached_)};
  }

  void resetPeak() {
    MutexLock lock(mutex_);
    recentPeak_ = inUse_;
  }

 private:
  struct Block {
    void* address;
    size_t bytes;
  };

  HostPool() {
    auto unlock = []() ABSL_NO_THREAD_SAFETY_ANALYSIS { get().mutex_.unlock(); };
    pthread_atfork([]() ABSL_NO_THREAD_SAFETY_ANALYSIS { get().mutex_.lock(); }, unlock, unlock);
  }

  static void release(void* address) {
    c10::profiledCPUMemoryReporter().Delete(address);
    size_t bytes = malloc_usable_size(address);
    if (bytes < kMinPooled) return c10::free_cpu(address);
    get().keep({address, bytes});
  }

  void* allocateFresh(size_t bytes) {
    try {
      return c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    } catch (const c10::Error&) {
      empty();
      return c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    }
  }

  void* take(size_t bytes) {
    MutexLock lock(mutex_);
    auto fit = bySize_.lower_bound({bytes, nullptr});
    // Blocks of sizes that are not asked for again must not pile up. A loose fit is better than trading one for
    // another.
    size_t limit = (2 * std::max(peak_, inUse_ + bytes)) - inUse_ - bytes;
    size_t slack = cached_ > limit ? bytes : bytes / kSlackDivisor;
    if (fit != bySize_.end() && fit->first.first <= bytes + slack) return remove(fit->second);
    trim(limit);
    return nullptr;
  }

  void noteInUse(size_t bytes) {
    MutexLock lock(mutex_);
    inUse_ += bytes;
    peak_ = std::max(peak_, inUse_);
    recentPeak_ = std::max(recentPeak_, inUse_);
  }

  void keep(Block block) {
    MutexLock lock(mutex_);
    inUse_ -= std::min(inUse_, block.bytes);
    cached_ += block.bytes;
    bySize_[{block.bytes, block.address}] = byAge_.insert(byAge_.end(), block);
    trim(open_ ? 2 * peak_ : kIdleBytes);
  }

  void* remove(std::list<Block>::iterator position) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Block block = *position;
    byAge_.erase(position);
    bySize_.erase({block.bytes, block.address});
    cached_ -= block.bytes;
    return block.address;
  }

  void trim(size_t limit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    while (cached_ > limit) c10::free_cpu(remove(byAge_.begin()));
  }

  Mutex mutex_;
  std::list<Block> byAge_ ABSL_GUARDED_BY(mutex_);
  std::map<std::pair<size_t, void*>, std::list<Block>::iterator> bySize_ ABSL_GUARDED_BY(mutex_);
  size_t cached_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t inUse_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t peak_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t recentPeak_ ABSL_GUARDED_BY(mutex_) = 0;
  bool open_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

void useHostPool(bool on) {
  c10::Allocator* standard = c10::GetDefaultCPUAllocator();
  HostPool& pool = HostPool::get();
  if (c10::GetCPUAllocator() != (on ? standard : &pool)) return;
  pool.setOpen(on);
  c10::SetCPUAllocator(on ? &pool : standard);
}

void emptyHostPool() {
  HostPool::get().empty();
  malloc_trim(0);
}

HostPoolStats readHostPool() { return HostPool::get().stats(); }

void resetHostPoolPeak() { HostPool::get().resetPeak(); }

}  // namespace bide
