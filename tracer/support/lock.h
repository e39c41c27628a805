// The tracer's one lock, which has to get along with the GIL.
#pragma once

#include <c10/core/Storage.h>
#include <functional>

#include "runtime/base/mutex.h"

namespace bide {

/// Guards all of the tracer's state. No thread waits for it with the GIL, so its holder may take the GIL.
extern Mutex tracerMutex;

/// Marks a function that must be called under a `TracerLock`.
#define BIDE_NEEDS_LOCK ABSL_EXCLUSIVE_LOCKS_REQUIRED(::bide::tracerMutex)

class ABSL_SCOPED_LOCKABLE TracerLock {
 public:
  TracerLock() ABSL_EXCLUSIVE_LOCK_FUNCTION(tracerMutex) { lock(); }
  ~TracerLock() ABSL_UNLOCK_FUNCTION() { unlock(); }
  TracerLock(const TracerLock&) = delete;
  TracerLock& operator=(const TracerLock&) = delete;

  static void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION(tracerMutex);
  static void unlock() ABSL_UNLOCK_FUNCTION(tracerMutex);
  /// Dropping a storage can run Python code, which has to wait until the lock is free.
  static void dropLater(c10::intrusive_ptr<c10::StorageImpl> storage) BIDE_NEEDS_LOCK;
  /// Runs an action, which must not throw, once the lock is free.
  static void runLater(std::function<void()> action) BIDE_NEEDS_LOCK;
};

}  // namespace bide
