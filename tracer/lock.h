// The tracer's one lock, which has to get along with the GIL.
#pragma once

#include <c10/core/Storage.h>

namespace bide {

/// Guards all of the tracer's state. No thread waits for it with the GIL, so its holder may take the GIL.
class TracerLock {
 public:
  TracerLock() { lock(); }
  ~TracerLock() { unlock(); }
  TracerLock(const TracerLock&) = delete;
  TracerLock& operator=(const TracerLock&) = delete;

  static void lock();
  static void unlock();
  /// Dropping a storage can run Python code, which has to wait until the lock is free.
  static void dropLater(c10::intrusive_ptr<c10::StorageImpl> storage);
};

}  // namespace bide
