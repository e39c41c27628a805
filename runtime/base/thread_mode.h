// The state of a thread that decides whether the tracer may defer its ops.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>
#include <cstdint>
#include <memory>

namespace bide {

/// What the tracer does with this thread's ops.
enum class ThreadMode : uint8_t {
  Record,
  /// They run eagerly, after the pending work that they need.
  Eager,
  /// They are Bide's own, on tensors that are never pending.
  Bypass,
};

ThreadMode threadMode();
ThreadMode exchangeThreadMode(ThreadMode mode);

class ThreadModeGuard {
 public:
  explicit ThreadModeGuard(ThreadMode mode) : before_(exchangeThreadMode(mode)) {}
  ~ThreadModeGuard() { exchangeThreadMode(before_); }
  ThreadModeGuard(const ThreadModeGuard&) = delete;
  ThreadModeGuard& operator=(const ThreadModeGuard&) = delete;

 private:
  ThreadMode before_;
};

/// Makes the ops of the thread that made it run eagerly, while it lives. It may end on any thread, and in any order.
class EagerBlock {
 public:
  EagerBlock();
  ~EagerBlock();
  EagerBlock(const EagerBlock&) = delete;
  EagerBlock& operator=(const EagerBlock&) = delete;

  static bool isOpenOnAnyThread();
  static bool isOpenOnAnotherThread();

 private:
  std::shared_ptr<std::atomic<int>> depth_;
};

/// Unlike the system's, it is never given out again.
using ThreadId = uint32_t;
/// That of autograd's workers, which work for whichever thread called `backward`.
inline constexpr ThreadId kAnyThread = 0;
ThreadId currentThread();
inline bool mayBeSameThread(ThreadId a, ThreadId b) { return a == b || a == kAnyThread || b == kAnyThread; }

/// Whether this thread is inside a collective op, or is a worker of a process group.
bool& servesCollective();
/// `threadMode`, but eager in an `EagerBlock` and for a collective's ops. Those come at moments that differ from one
/// iteration to the next, and so would make every graph a new one.
ThreadMode modeOfCaller();
/// Whether this thread is running autograd nodes for a backward pass that may be replayed later.
bool& runsBackwardNodes();

/// Says that PyTorch's PrivateUse1 backend is the `bide` device.
void noteBideDevice();
bool hasBideDevice();

/// Marks the time in which this thread runs an op of the `bide` device on the backing tensors.
class InDeviceOp {
 public:
  InDeviceOp();
  ~InDeviceOp();
  InDeviceOp(const InDeviceOp&) = delete;
  InDeviceOp& operator=(const InDeviceOp&) = delete;

  static bool isActive();
};

/// Keeps Bide's own ops away from the tracer and from whatever the thread is in: autograd, autocast, vmap, modes.
class CleanDispatch {
 public:
  CleanDispatch();

  /// Whether this thread works for one that had it, as gloo's workers do for a collective that a program has started.
  static bool isInherited();

 private:
  ThreadModeGuard mode_{ThreadMode::Bypass};
  c10::impl::ForceDispatchKeyGuard keys_;
};

}  // namespace bide
