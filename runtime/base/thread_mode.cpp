#include "runtime/base/thread_mode.h"

#include <c10/util/thread_name.h>

#include <atomic>

namespace bide {
namespace {

constinit thread_local ThreadMode currentMode = ThreadMode::Record;
constinit thread_local int deviceOps = 0;
constinit std::atomic<bool> isDeviceInstalled = false;

}  // namespace

ThreadMode threadMode() { return currentMode; }

ThreadMode exchangeThreadMode(ThreadMode mode) { return std::exchange(currentMode, mode); }

bool& servesCollective() {
  thread_local bool serves = c10::getThreadName().starts_with("pt_gloo");
  return serves;
}

ThreadMode modeOfCaller() {
  return currentMode == ThreadMode::Record && servesCollective() ? ThreadMode::Eager : currentMode;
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
    : keys_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
            c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::default_excluded_set | c10::python_ks) {}

}  // namespace bide
