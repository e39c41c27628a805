#include "tracer/dispatch/sdpa_backend.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/native/transformers/attention.h>
#include <c10/util/ScopeExit.h>

#include <shared_mutex>

#include "runtime/base/private_access.h"
#include "tracer/record/tracer.h"

namespace bide {

using ChoiceStub =
    at::native::DispatchStub<at::native::fused_sdp_choice_fn, decltype(at::native::_fused_sdp_choice_stub)>;
BIDE_EXPOSE_MEMBER(kernelsOf, ChoiceStub, impl);

namespace {

using at::SDPBackend;
using at::Tensor;

at::native::fused_sdp_choice_fn usualChoice = nullptr;
/// PyTorch's choice reads a process-wide flag, which `chooseWithoutCudnn` turns off for a moment.
std::shared_mutex flagMutex;

bool lengthsKeepChanging(const Tensor& query, const Tensor& key) {
  TracerLock lock;
  return Tracer::get().attentionLengths().keepChanging(query, key);
}

SDPBackend chooseWithoutCudnn(c10::function_ref<SDPBackend()> ask) {
  SDPBackend choice{};
  std::unique_lock lock(flagMutex);
  // Python code on other threads, such as `sdpa_kernel`, saves the flag and restores it later.
  frontend().exclusively([&] {
    auto restore = c10::make_scope_exit(
        [before = at::globalContext().userEnabledCuDNNSDP()] { at::globalContext().setSDPUseCuDNN(before); });
    at::globalContext().setSDPUseCuDNN(false);
    choice = ask();
  });
  return choice;
}

/// cuDNN's result is laid out like the query, and the memory-efficient kernel's only if that has its heads side by
/// side.
bool keepsLayout(const Tensor& query) {
  return query.size(1) == 1 || query.size(2) == 1 || query.stride(1) < query.stride(2);
}

int64_t choose(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
               double dropout, bool isCausal, std::optional<double> scale, bool groupsQueries) {
  auto ask = [&] {
    return static_cast<SDPBackend>(usualChoice(query, key, value, mask, dropout, isCausal, scale, groupsQueries));
  };
  std::shared_lock lock(flagMutex);
  SDPBackend usual = ask();
  lock.unlock();
  // Another kernel would drop other elements, or save other tensors than a checkpoint's first pass did.
  if (usual != SDPBackend::cudnn_attention || dropout != 0 || !mayDefer(c10::kCUDA) || !isPlain(query) ||
      at::SavedTensorDefaultHooks::get_hooks() || !at::globalContext().userEnabledMathSDP() ||
      !lengthsKeepChanging(query, key)) {
    return static_cast<int64_t>(usual);
  }
  SDPBackend other = chooseWithoutCudnn(ask);
  bool suits = other == SDPBackend::flash_attention || (other == SDPBackend::efficient_attention && keepsLayout(query));
  return static_cast<int64_t>(suits ? other : usual);
}

}  // namespace

void installSdpaChoice() {
  void*& kernel = kernelsOf(at::native::_fused_sdp_choice_stub).cuda_dispatch_ptr;
  if (kernel == nullptr) return;
  usualChoice = reinterpret_cast<at::native::fused_sdp_choice_fn>(kernel);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose);
}

}  // namespace bide
