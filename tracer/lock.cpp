#include "tracer/lock.h"

#include <mutex>
#include <vector>

#include "tracer/language.h"

namespace bide {
namespace {

struct LockState {
  std::mutex mutex;
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> dropped;
};

LockState& lockState() {
  static auto* const kInstance = new LockState;
  return *kInstance;
}

}  // namespace

void TracerLock::lock() {
  if (lockState().mutex.try_lock()) return;
  void* suspended = language().suspend();
  lockState().mutex.lock();
  language().resume(suspended);
}

void TracerLock::unlock() {
  auto dropped = std::exchange(lockState().dropped, {});
  lockState().mutex.unlock();
}

void TracerLock::dropLater(c10::intrusive_ptr<c10::StorageImpl> storage) {
  lockState().dropped.push_back(std::move(storage));
}

}  // namespace bide
