#include "tracer/script/call_modes.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include "tracer/record/tracer.h"
#include "tracer/support/named_tensors.h"

namespace bide {
namespace {

/// A backward pass leaves out the key of named tensors, which matters only to those.
constexpr c10::DispatchKeySet kNamed = namedKeys();

c10::DispatchKeySet keysOf(uint64_t bits) { return {c10::DispatchKeySet::RAW, bits}; }

bool isIntercepted() {
  constexpr c10::DispatchKeySet kModes({c10::DispatchKey::Python, c10::DispatchKey::PreDispatch,
                                        c10::DispatchKey::Tracer, c10::DispatchKey::Functionalize,
                                        c10::DispatchKey::FuncTorchDynamicLayerFrontMode, c10::DispatchKey::VmapMode});
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(kModes) ||
         at::impl::PythonTorchFunctionTLS::stack_len() != 0 || torch::autograd::AnomalyMode::is_enabled() ||
         torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
}

void appendAttentionChoice(std::vector<int64_t>& key) {
  at::Context& context = at::globalContext();
  key.insert(key.end(), {int64_t{context.userEnabledFlashSDP()}, int64_t{context.userEnabledMemEfficientSDP()},
                         int64_t{context.userEnabledMathSDP()}, int64_t{context.userEnabledCuDNNSDP()},
                         int64_t{context.allowFP16BF16ReductionMathSDP()}});
  for (at::SDPBackend backend : context.sDPPriorityOrder()) key.push_back(static_cast<int64_t>(backend));
  TracerLock lock;
  key.push_back(Tracer::get().attentionLengths().changing());
}

}  // namespace

DispatchMode DispatchMode::current() {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  return {keys.included_.raw_repr(),
          (keys.excluded_ - kNamed).raw_repr(),
          c10::GradMode::is_enabled(),
          c10::InferenceMode::is_enabled(),
          at::autocast::is_autocast_cache_enabled(),
          at::autocast::get_autocast_dtype(c10::kCPU),
          at::autocast::get_autocast_dtype(c10::kCUDA)};
}

void DispatchMode::apply() const {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.included_ = keysOf(includedKeys);
  keys.excluded_ = keysOf(excludedKeys) | (keys.excluded_ & kNamed);
  c10::impl::_force_tls_local_dispatch_key_set(keys);
  c10::GradMode::set_enabled(tracksGradients);
  at::autocast::set_autocast_cache_enabled(cachesCasts);
  at::autocast::set_autocast_dtype(c10::kCPU, cpuCasts);
  at::autocast::set_autocast_dtype(c10::kCUDA, cudaCasts);
}

bool DispatchMode::autocasts() const {
  return !keysOf(excludedKeys).has(c10::DispatchKey::AutocastCPU) ||
         !keysOf(excludedKeys).has(c10::DispatchKey::AutocastCUDA);
}

bool appendCallModes(std::vector<int64_t>& key) {
  if (isIntercepted()) return false;
  DispatchMode mode = DispatchMode::current();
  at::autocast::increment_nesting();
  bool isInAutocast = at::autocast::decrement_nesting() > 0;
  bool hasHooks = at::SavedTensorDefaultHooks::get_hooks().has_value();
  // A checkpoint's second pass enters autocast even if it is off. It is never observed, so it needs the first's key.
  if (hasHooks && torch::autograd::get_current_graph_task_id() != -1 && !mode.autocasts()) isInAutocast = false;
  key.insert(key.end(),
             {static_cast<int64_t>(mode.includedKeys), static_cast<int64_t>(mode.excludedKeys),
              int64_t{mode.tracksGradients}, int64_t{mode.isInference}, int64_t{mode.cachesCasts},
              static_cast<int64_t>(mode.cpuCasts), static_cast<int64_t>(mode.cudaCasts), int64_t{isInAutocast},
              int64_t{hasHooks}, static_cast<int64_t>(GlobalOpState::capture(true).bits()),
              Tracer::defersOn(c10::kCUDA) ? c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice().index() : -1});
  appendAttentionChoice(key);
  return true;
}

}  // namespace bide
