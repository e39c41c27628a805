#include "tracer/support/lock.h"

#include <vector>

#include "tracer/support/frontend.h"

namespace bide {
namespace {

std::vector<c10::intrusive_ptr<c10::StorageImpl>>& droppedStorages() BIDE_NEEDS_LOCK {
  static auto* const kInstance = new std::vector<c10::intrusive_ptr<c10::StorageImpl>>;
  return *kInstance;
}

}  // namespace

constinit Mutex tracerMutex;

void TracerLock::lock() {
  if (tracerMutex.tryLock()) return;
  void* suspended = frontend().suspend();
  tracerMutex.lock();
  frontend().resume(suspended);
}

void TracerLock::unlock() {
  auto dropped = std::exchange(droppedStorages(), {});
  tracerMutex.unlock();
}

void TracerLock::dropLater(c10::intrusive_ptr<c10::StorageImpl> storage) {
  droppedStorages().push_back(std::move(storage));
}

}  // namespace bide
