// What the tracer needs from the language that calls it, and the lock that must get along with that language's own.
#pragma once

#include <c10/core/Storage.h>
#include <c10/util/FunctionRef.h>

#include <string>

namespace bide {

struct SourceLine {
  /// "file:line", or "an unknown line".
  std::string str() const;

  /// Lives as long as the process.
  const std::string* file = nullptr;
  int line = 0;
};

struct Language {
  /// Whether it calls `beforeFork` and `afterFork` itself.
  bool guardsForks = false;
  SourceLine (*currentLine)() = [] { return SourceLine(); };
  /// Lets other threads run the interpreter while this one waits. The result is for `resume`.
  void* (*suspend)() = [] { return static_cast<void*>(nullptr); };
  void (*resume)(void*) = [](void*) {};
  /// Runs something while no other thread runs the interpreter.
  void (*exclusively)(c10::function_ref<void()>) = [](c10::function_ref<void()> action) { action(); };
};

Language& language();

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
