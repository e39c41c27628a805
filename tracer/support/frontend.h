// What the tracer needs from the language that calls it.
#pragma once

#include <c10/util/FunctionRef.h>

#include <pthread.h>
#include <string>
#include <vector>

namespace bide {

struct SourceLine {
  /// "file:line", or "an unknown line".
  std::string str() const;

  /// Lives as long as the process.
  const std::string* file = nullptr;
  int line = 0;
};

/// Where a thread is in the interpreter's code.
struct ThreadPosition {
  /// For a thread that runs none of that code, and for a frontend that cannot tell.
  static constexpr uint64_t kNowhere = 0;
  static constexpr uint64_t kUnknown = 1;

  pthread_t thread;
  uint64_t instruction;
  /// It is plainly in a wait, and not in an op.
  bool isWaiting;
};

/// How the interpreter's code has gone under `runWatched`.
enum class Watched : uint8_t { NotRun, StayedInPyTorch, LeftPyTorch };

struct FrontendHooks {
  /// Whether it calls `beforeFork` and `afterFork` itself.
  bool guardsForks = false;
  SourceLine (*currentLine)() = [] { return SourceLine(); };
  uint64_t (*currentInstruction)() = [] { return ThreadPosition::kUnknown; };
  /// For use inside `exclusively`.
  std::vector<ThreadPosition> (*otherThreads)() = [] { return std::vector<ThreadPosition>(); };
  /// Whether an unpack hook is that of `torch.utils.checkpoint`. For use inside `exclusively`.
  bool (*isCheckpointHook)(void* function) = [](void*) { return false; };
  /// Hears, without the lock, that a late error is being raised, and that this thread's updates after the op at that
  /// position were not applied.
  void (*onLateError)(int64_t position) = [](int64_t) {};
  /// Lets other threads run the interpreter while this one waits. The result is for `resume`.
  void* (*suspend)() = [] { return static_cast<void*>(nullptr); };
  void (*resume)(void*) = [](void*) {};
  /// Runs a kernel that is the interpreter's code, and turns eager before that calls compiled code of unknown kind.
  Watched (*runWatched)(c10::function_ref<void()>) = [](c10::function_ref<void()>) { return Watched::NotRun; };
  /// Runs something while no other thread runs the interpreter.
  void (*exclusively)(c10::function_ref<void()>) = [](c10::function_ref<void()> action) { action(); };
};

FrontendHooks& frontend();

}  // namespace bide
