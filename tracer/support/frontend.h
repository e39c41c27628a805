// What the tracer needs from the language that calls it.
#pragma once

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

struct FrontendHooks {
  /// Whether it calls `beforeFork` and `afterFork` itself.
  bool guardsForks = false;
  SourceLine (*currentLine)() = [] { return SourceLine(); };
  /// Lets other threads run the interpreter while this one waits. The result is for `resume`.
  void* (*suspend)() = [] { return static_cast<void*>(nullptr); };
  void (*resume)(void*) = [](void*) {};
  /// Runs something while no other thread runs the interpreter.
  void (*exclusively)(c10::function_ref<void()>) = [](c10::function_ref<void()> action) { action(); };
};

FrontendHooks& frontend();

}  // namespace bide
