#include "tracer/execute/launch_thread.h"

#include <c10/core/StreamGuard.h>
#include <sched.h>
#include <unistd.h>

#include <ranges>
#include <thread>

#include "runtime/streams.h"
#include "tracer/support/frontend.h"

namespace bide {
namespace {

using Clock = std::chrono::steady_clock;

/// Waking the thread costs the caller a system call, so it polls for this long before it sleeps.
constexpr auto kPatience = std::chrono::milliseconds(2);
/// Only a library that builds a kernel takes this long.
constexpr auto kLongWait = std::chrono::milliseconds(200);
/// Python and autograd take one each.
constexpr int kMinCores = 4;

bool hasCoreToSpare() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 && CPU_COUNT(&cores) >= kMinCores;
}

/// For about a microsecond. A thread that polls harder slows the one that shares its core.
void relax() {
#if defined(__x86_64__)
  constexpr int kPauses = 24;
  for (int i = 0; i < kPauses; ++i) __builtin_ia32_pause();
#endif
}

/// Without the GIL, which a profiler may make the thread ask for.
void waitUntil(c10::function_ref<bool()> isDone) {
  void* suspended = frontend().suspend();
  for (Clock::time_point start = Clock::now(); !isDone(); relax()) {
    Clock::duration waited = Clock::now() - start;
    if (waited > kPatience) std::this_thread::yield();
    if (waited > kLongWait) std::this_thread::sleep_for(kPatience);
  }
  frontend().resume(suspended);
}

}  // namespace

LaunchThread& LaunchThread::get() {
  // A forked child has no thread, and the parent's may have left the mutex locked.
  static auto* instance = new LaunchThread;
  if (instance->threadsProcess_ != 0 && instance->threadsProcess_ != getpid()) instance = new LaunchThread;
  return *instance;
}

bool LaunchThread::startThread(c10::DeviceType type) {
  static const bool kHasCore = hasCoreToSpare();
  // The simulator is there for tests, which must reach the thread on any machine.
  if (!kHasCore && type != c10::kCPU) return false;
  // A profiler sees only the threads that PyTorch knows.
  if (at::hasCallbacks()) return false;
  if (threadsProcess_ == 0) {
    threadsProcess_ = getpid();
    std::thread([this] { serve(); }).detach();
  }
  return true;
}

void LaunchThread::start(Steps& steps, c10::Stream stream, bool mayUseThread, bool callerWaits) {
  callerWaits_ = callerWaits;
  steps_ = &steps;
  stream_ = stream;
  allowed_ = 0;
  handedBack_ = SIZE_MAX;
  failed_ = false;
  usesThread_ = mayUseThread && startThread(stream.device_type());
  if (usesThread_) state_ = State::Working;
}

void LaunchThread::wake() {
  std::scoped_lock lock(mutex_);
  asleep_ = false;
  wake_.notify_one();
}

void LaunchThread::runOnThread(c10::function_ref<void()> task, c10::Device device) {
  if (!startThread(device.type())) return task();
  c10::Stream stream = currentStream(device);
  std::exception_ptr failure;
  const std::function<void()> guarded = [&] {
    try {
      c10::StreamGuard guard(stream);
      task();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  };
  task_ = &guarded;
  waitUntil([&] {
    if (asleep_) wake();
    return task_ == nullptr;
  });
  if (failure) std::rethrow_exception(failure);
}

void LaunchThread::attempt(size_t end) {
  try {
    steps_->advance(end, *stream_);
  } catch (const std::exception&) {
    failure_ = std::current_exception();
    failed_ = true;
  }
}

void LaunchThread::allow(size_t end) {
  if (allowed_ != end) allowed_ = end;
  size_t own = usesThread_ ? std::min(end, handedBack_ == SIZE_MAX ? 0 : handedBack_ + 1) : end;
  if (!failed_ && steps_->stepsTaken() < own) {
    CleanDispatch clean;
    c10::StreamGuard stream(*stream_);
    attempt(own);
    handedBack_ = SIZE_MAX;
  }
  if (asleep_ && !failed_ && steps_->stepsTaken() < end) wake();
}

void LaunchThread::await(size_t end) {
  waitUntil([&] {
    allow(end);
    return failed_ || steps_->stepsTaken() >= end;
  });
}

bool LaunchThread::stop() {
  if (usesThread_) {
    std::unique_lock lock(mutex_);
    state_ = asleep_ ? State::Idle : State::Stopping;
    lock.unlock();
    waitUntil([&] { return state_ == State::Idle; });
  }
  steps_ = nullptr;
  return !failed_;
}

void LaunchThread::finish(Run& run, c10::Stream stream) {
  std::span<const compiler::Plan::Step> steps = run.program().plan.steps;
  size_t end = steps.size();
  while (end > run.stepsTaken() && !std::holds_alternative<compiler::Plan::Call>(steps[end - 1].action)) --end;
  if (end > run.stepsTaken()) {
    end = run.rangeOf(end - 1).second;
    start(run, stream, !run.program().mixesSettings, /*callerWaits=*/true);
    await(end);
    if (!stop()) std::rethrow_exception(std::exchange(failure_, {}));
  }
  run.advance(steps.size(), stream);
}

void LaunchThread::serve() {
  CleanDispatch clean;
  while (true) {
    for (Clock::time_point busy = Clock::now(); Clock::now() - busy < kPatience; relax()) {
      if (state_ == State::Stopping) state_ = State::Idle;
      while (state_ == State::Working && takeStep()) busy = Clock::now();
      if (const std::function<void()>* task = task_) {
        (*task)();
        task_ = nullptr;
        busy = Clock::now();
      }
    }
    std::unique_lock lock(mutex_);
    if (state_ == State::Stopping) state_ = State::Idle;
    asleep_ = true;
    // Steps that were allowed since the last look have woken nobody.
    if (state_ == State::Working && nextStep() < allowed_) asleep_ = false;
    wake_.wait(lock, [&] { return !asleep_; });
  }
}

size_t LaunchThread::nextStep() const { return handedBack_ == SIZE_MAX && !failed_ ? steps_->stepsTaken() : SIZE_MAX; }

bool LaunchThread::takeStep() {
  size_t next = nextStep();
  if (next >= allowed_) return false;
  size_t end = std::min<size_t>(steps_->rangeOf(next).second, allowed_);
  auto touchesGlobalState = [&](size_t step) { return steps_->touchesGlobalState(step); };
  if (std::ranges::any_of(std::views::iota(next, end), touchesGlobalState)) {
    handedBack_ = end - 1;
  } else {
    c10::StreamGuard stream(*stream_);
    BesidePython beside(!callerWaits_);
    attempt(end);
  }
  return true;
}

}  // namespace bide
