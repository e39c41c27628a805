// A thread that issues a run's steps, so that the thread that runs Python does not pay for the launches.
//
// PyTorch keeps cuDNN's plans by thread, and a model's can take seconds to make. So recorded convolutions run here.
#pragma once

#include <condition_variable>

#include "runtime/run.h"
#include "tracer/support/lock.h"

namespace bide {

class LaunchThread {
 public:
  static LaunchThread& get() BIDE_NEEDS_LOCK;

  void start(Run& run, c10::Stream stream) { start(run, stream, !run.program().mixesSettings); }
  void start(Steps& steps, c10::Stream stream, bool mayUseThread = true, bool callerWaits = false);
  /// Lets the steps before `end` be taken. Those that touch global state are taken here, by the caller.
  void allow(size_t end);
  /// Allows them, and returns once they have been taken or one has thrown.
  void await(size_t end);
  bool awaitsCaller() const { return handedBack_ != SIZE_MAX; }
  /// Waits for the step that is under way, and lets go of the run. False if a step has thrown.
  bool stop();
  /// Takes the rest of a run, with the library calls on this thread, and throws what a step throws.
  void finish(Run& run, c10::Stream stream);
  /// Has the thread do something that calls no Python, on the caller's current stream, and throws what that throws.
  void runOnThread(c10::function_ref<void()> task, c10::Device device);

 private:
  enum class State : uint8_t { Idle, Working, Stopping };

  /// False where the caller has to do the work itself.
  bool startThread(c10::DeviceType type);
  void wake();
  void serve();
  /// False if there was none to take.
  bool takeStep();
  /// The one that the thread would take, or SIZE_MAX if it may take none.
  size_t nextStep() const;
  void attempt(size_t end);

  Steps* steps_ = nullptr;
  std::optional<c10::Stream> stream_;
  /// False where there is no core to spare, or where steps change settings that all threads share.
  bool usesThread_ = false;
  /// The caller runs no Python until the steps have been taken.
  bool callerWaits_ = false;
  int threadsProcess_ = 0;
  std::atomic<State> state_ = State::Idle;
  /// The thread polls this, so it does not share its line of the cache with what the caller reads at each op.
  alignas(64) std::atomic<size_t> allowed_ = 0;
  /// The last of the steps that the thread has left to the caller.
  alignas(64) std::atomic<size_t> handedBack_ = SIZE_MAX;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  std::atomic<const std::function<void()>*> task_ = nullptr;
  std::atomic<bool> asleep_ = false;
  /// Only for the condition variable.
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace bide
