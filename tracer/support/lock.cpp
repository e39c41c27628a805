#include "tracer/support/lock.h"

#include <vector>

#include "tracer/support/frontend.h"

namespace bide {
namespace {

std::vector<c10::intrusive_ptr<c10::StorageImpl>>& droppedStorages() BIDE_NEEDS_LOCK {
  static auto* const kInstance = new std::vector<c10::intrusive_ptr<c10::StorageImpl>>;
  return *kInstance;
}

std::vector<std::function<void()>>& laterActions() BIDE_NEEDS_LOCK {
  static auto* const kInstance = new std::vector<std::function<void()>>;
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
  auto actions = std::exchange(laterActions(), {});
  tracerMutex.unlock();
  for (const std::function<void()>& action : actions) action();
}

void TracerLock::runLater(std::function<void()> action) { laterActions().push_back(std::move(action)); }

void TracerLock::dropLater(c10::intrusive_ptr<c10::StorageImpl> storage) {
  droppedStorages().push_back(std::move(storage));
}

}  // namespace bide
