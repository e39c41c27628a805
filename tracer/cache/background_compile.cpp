#include "tracer/cache/background_compile.h"

#include "runtime/base/mutex.h"

namespace bide {
namespace {

/// The last owner of such a future waits for its thread. So each is held here, or by the next, until it is ready.
struct Latest {
  static Latest& get() {
    static auto* const kInstance = new Latest;
    return *kInstance;
  }

  Mutex mutex;
  std::shared_future<compiler::Plan> plan ABSL_GUARDED_BY(mutex);
};

/// `exit` destroys its thread's variables before any of MLIR's statics. The thread that loads a library is most often
/// the main one.
[[gnu::constructor]] void awaitAtExit() {
  struct Waiter {
    ~Waiter() { BackgroundCompile::awaitAll(); }
  };
  thread_local Waiter waiter;
}

}  // namespace

BackgroundCompile::BackgroundCompile(compiler::Trace trace, compiler::Target target, double due)
    : trace_(std::make_shared<const compiler::Trace>(std::move(trace))), due_(due) {
  // The line would break into the user's own output.
  target.showsProgress = false;
  Latest& latest = Latest::get();
  MutexLock lock(latest.mutex);
  auto compile = [trace = trace_, target = std::move(target), before = latest.plan]() mutable {
    if (before.valid()) std::exchange(before, {}).wait();
    return compiler::compile(*trace, target);
  };
  latest.plan = plan_ = std::async(std::launch::async, std::move(compile));
}

void BackgroundCompile::awaitAll() {
  Latest& latest = Latest::get();
  MutexLock lock(latest.mutex);
  if (latest.plan.valid()) std::exchange(latest.plan, {}).wait();
}

}  // namespace bide
