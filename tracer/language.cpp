#include "tracer/language.h"

#include <mutex>
#include <vector>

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

std::string SourceLine::str() const { return file != nullptr ? *file + ":" + std::to_string(line) : "an unknown line"; }

Language& language() {
  static Language instance;
  return instance;
}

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
