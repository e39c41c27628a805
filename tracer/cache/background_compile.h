// Compiles on another thread while a graph goes on running op by op.
#pragma once

#include <future>

#include "codegen/interface.h"

namespace bide {

class BackgroundCompile {
 public:
  /// It begins when the one before has ended. `due` is by the `CompileBudget`'s estimate of the work done.
  BackgroundCompile(compiler::Trace trace, compiler::Target target, double due);
  /// Neither a fork nor the end of the process may come in the middle of one.
  static void awaitAll();

  const compiler::Trace& trace() const { return *trace_; }
  /// When the graph changes over, finished or not, so that no clock decides a bit of a result.
  double due() const { return due_; }
  /// Waits for it, and throws what the compiler has thrown.
  const compiler::Plan& plan() const { return plan_.get(); }

 private:
  std::shared_ptr<const compiler::Trace> trace_;
  double due_;
  std::shared_future<compiler::Plan> plan_;
};

}  // namespace bide
