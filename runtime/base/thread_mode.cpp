#include "runtime/base/thread_mode.h"

#include <c10/util/thread_name.h>

#include <atomic>

namespace bide {
namespace {

/// No tensor has this key, so excluding it changes nothing.
constexpr c10::DispatchKey kCleanMark = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

constinit thread_local ThreadMode currentMode = ThreadMode::Record;
constinit thread_local int deviceOps = 0;
/// Null until the thread makes an `EagerBlock`.
constinit thread_local const std::atomic<int>* eagerDepth = nullptr;
constinit std::atomic<int> eagerBlocks = 0;
constinit std::atomic<bool> isDeviceInstalled = false;

}  // namespace

ThreadMode threadMode() { return currentMode; }

ThreadMode exchangeThreadMode(ThreadMode mode) { return std::exchange(currentMode, mode); }

bool& servesCollective() {
  thread_local bool serves = c10::getThreadName().starts_with("pt_gloo");
  return serves;
}

ThreadMode modeOfCaller() {
  if (currentMode != ThreadMode::Record) return currentMode;
  return (eagerDepth != nullptr && *eagerDepth != 0) || servesCollective() ? ThreadMode::Eager : ThreadMode::Record;
}

EagerBlock::EagerBlock() {
  struct Depth {
    ~Depth() { eagerDepth = nullptr; }
    std::shared_ptr<std::atomic<int>> count = std::make_shared<std::atomic<int>>(0);
  };
  thread_local const Depth kDepth;
  depth_ = kDepth.count;
  eagerDepth = depth_.get();
  ++*depth_;
  ++eagerBlocks;
}

EagerBlock::~EagerBlock() {
  --*depth_;
  --eagerBlocks;
}

bool EagerBlock::isOpenOnAnyThread() { return eagerBlocks != 0; }

bool EagerBlock::isOpenOnAnotherThread() { return eagerBlocks != (eagerDepth != nullptr ? eagerDepth->load() : 0); }

ThreadId currentThread() {
  static constinit std::atomic<ThreadId> last = kAnyThread;
  thread_local const ThreadId kOwn = c10::getThreadName().starts_with("pt_autograd") ? kAnyThread : ++last;
  return kOwn;
}

bool& runsBackwardNodes() {
  constinit thread_local bool runs = false;
  return runs;
}

void noteBideDevice() { isDeviceInstalled = true; }

bool hasBideDevice() { return isDeviceInstalled; }

InDeviceOp::InDeviceOp() { ++deviceOps; }

InDeviceOp::~InDeviceOp() { --deviceOps; }

bool InDeviceOp::isActive() { return deviceOps != 0; }

CleanDispatch::CleanDispatch()
    : keys_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect), c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                                      c10::default_excluded_set | c10::python_ks |
                                                                      c10::DispatchKeySet(kCleanMark)) {}

bool CleanDispatch::isInherited() { return c10::impl::tls_is_dispatch_key_excluded(kCleanMark); }

}  // namespace bide
