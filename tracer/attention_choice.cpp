#include "tracer/attention_choice.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/native/transformers/attention.h>
#include <c10/util/ScopeExit.h>

#include "tracer/private_access.h"
#include "tracer/tracer.h"

namespace bide {

using ChoiceStub =
    at::native::DispatchStub<at::native::fused_sdp_choice_fn, decltype(at::native::_fused_sdp_choice_stub)>;
BIDE_EXPOSE_MEMBER(kernelsOf, ChoiceStub, impl);

namespace {

using at::SDPBackend;
using at::Tensor;

/// An encoder and a decoder have three pairs of lengths between them.
constexpr size_t kMostSteadyLengths = 3;

at::native::fused_sdp_choice_fn usualChoice = nullptr;

bool lengthsKeepChanging(const Tensor& query, const Tensor& key) {
  using Heads = std::tuple<int64_t, int64_t, int64_t>;
  static auto* const kSeen = new absl::flat_hash_map<Heads, absl::flat_hash_set<std::pair<int64_t, int64_t>>>;
  TracerLock lock;
  auto& lengths = (*kSeen)[{query.size(1), key.size(1), query.size(3)}];
  if (lengths.size() <= kMostSteadyLengths) lengths.emplace(query.size(2), key.size(2));
  return lengths.size() > kMostSteadyLengths;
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
  SDPBackend usual = ask();
  // Another kernel would drop other elements, or save other tensors than a checkpoint's first pass did.
  if (usual != SDPBackend::cudnn_attention || dropout != 0 || !mayDefer(c10::kCUDA) || !isPlain(query) ||
      at::SavedTensorDefaultHooks::get_hooks() || !at::globalContext().userEnabledMathSDP() ||
      !lengthsKeepChanging(query, key)) {
    return static_cast<int64_t>(usual);
  }
  at::globalContext().setSDPUseCuDNN(false);
  auto restore = c10::make_scope_exit([] { at::globalContext().setSDPUseCuDNN(true); });
  SDPBackend other = ask();
  bool suits = other == SDPBackend::flash_attention || (other == SDPBackend::efficient_attention && keepsLayout(query));
  return static_cast<int64_t>(suits ? other : usual);
}

}  // namespace

void steerAttention() {
  void*& kernel = kernelsOf(at::native::_fused_sdp_choice_stub).cuda_dispatch_ptr;
  if (kernel == nullptr) return;
  usualChoice = reinterpret_cast<at::native::fused_sdp_choice_fn>(kernel);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose);
}

}  // namespace bide
