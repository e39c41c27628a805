#include "tracer/launcher.h"

#include <c10/core/StreamGuard.h>
#include <sched.h>
#include <unistd.h>

#include <thread>

#include "tracer/language.h"

namespace bide {
namespace {

using Clock = std::chrono::steady_clock;

/// Waking the thread costs the caller a system call, so it polls for this long before it sleeps.
constexpr auto kPatience = std::chrono::milliseconds(2);
/// Python and autograd take one each.
constexpr int kFewestCores = 4;

bool hasCoreToSpare() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 && CPU_COUNT(&cores) >= kFewestCores;
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace

Launcher& Launcher::get() {
  // A forked child has no thread, and the parent's may have left the mutex locked.
  static auto* instance = new Launcher;
  if (instance->threadsProcess_ != 0 && instance->threadsProcess_ != getpid()) instance = new Launcher;
  return *instance;
}

void Launcher::start(Run& run, c10::Stream stream) {
  static const bool kHasCore = hasCoreToSpare();
  run_ = &run;
  stream_ = stream;
  allowed_ = 0;
  handedBack_ = SIZE_MAX;
  failed_ = false;
  // The simulator is there for tests, which must reach the thread on any machine.
  usesThread_ = (kHasCore || stream.device_type() == c10::kCPU) && !run.program().mixesSettings;
  // A profiler sees only the threads that PyTorch knows.
  usesThread_ &= !at::hasCallbacks();
  if (!usesThread_) return;
  if (threadsProcess_ == 0) {
    threadsProcess_ = getpid();
    std::thread([this] { serve(); }).detach();
  }
  state_ = State::Working;
}

void Launcher::attempt(size_t step) {
  try {
    run_->advance(step + 1, *stream_);
  } catch (const std::exception&) {
    failed_ = true;
  }
}

void Launcher::allow(size_t end) {
  allowed_ = end;
  size_t own = usesThread_ ? std::min(end, handedBack_ == SIZE_MAX ? 0 : handedBack_ + 1) : end;
  if (!failed_ && run_->stepsTaken() < own) {
    CleanDispatch clean;
    c10::StreamGuard stream(*stream_);
    attempt(own - 1);
    handedBack_ = SIZE_MAX;
  }
  if (!asleep_ || failed_ || run_->stepsTaken() >= end) return;
  std::scoped_lock lock(mutex_);
  asleep_ = false;
  wake_.notify_one();
}

bool Launcher::stop() {
  if (usesThread_) {
    std::unique_lock lock(mutex_);
    state_ = asleep_ ? State::Idle : State::Stopping;
    lock.unlock();
    // A profiler may make the thread ask for the GIL.
    void* suspended = language().suspend();
    for (Clock::time_point start = Clock::now(); state_ != State::Idle; relax()) {
      if (Clock::now() - start > kPatience) std::this_thread::yield();
    }
    language().resume(suspended);
  }
  run_ = nullptr;
  return !failed_;
}

void Launcher::serve() {
  CleanDispatch clean;
  while (true) {
    if (state_ == State::Working) work();
    std::unique_lock lock(mutex_);
    if (state_ == State::Stopping) state_ = State::Idle;
    asleep_ = true;
    wake_.wait(lock, [&] { return !asleep_; });
  }
}

void Launcher::work() {
  c10::StreamGuard stream(*stream_);
  for (Clock::time_point busy = Clock::now(); state_ == State::Working && !failed_; relax()) {
    size_t next = handedBack_ == SIZE_MAX ? run_->stepsTaken() : SIZE_MAX;
    if (next >= allowed_) {
      if (Clock::now() - busy > kPatience) return;
    } else if (run_->program().touchesGlobalState(next)) {
      handedBack_ = next;
    } else {
      attempt(next);
      busy = Clock::now();
    }
  }
}

}  // namespace bide
