#include "tracer/dispatch/decompose_bins.h"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros.h>

#include "tracer/graph/lazy_storage.h"
#include "tracer/ops/op_call.h"

namespace bide {
namespace {

using at::Tensor;

template <const char* const& Fault>
Tensor selectRow(const Tensor& self, int64_t dim, const Tensor& index) {
  TORCH_CHECK_VALUE(!self.is_cpu() || index.item<int64_t>() == 0, Fault);
  return self.index_select(dim, index);
}

/// The same values, which are poisoned if `isWrong`.
Tensor unless(const Tensor& isWrong, const Tensor& values, const char* op) {
  auto select =
      c10::Dispatcher::singleton().findSchemaOrThrow(op, "").typed<Tensor(const Tensor&, int64_t, const Tensor&)>();
  return select.call(values.unsqueeze(0), 0, isWrong.to(c10::kLong).view(1)).squeeze(0);
}

Tensor checkBins(const Tensor& bins, int64_t columns) {
  if (bins.numel() == 0) return bins;
  Tensor falls = bins.slice(0, 1).lt(bins.slice(0, 0, -1)).any();
  Tensor outside = bins.lt(0).logical_or(bins.gt(std::min<int64_t>(columns, INT32_MAX))).any();
  return unless(falls.logical_or(outside), bins, "bide::valid_bins");
}

/// Where they can be read at no cost, eager's errors come at the call.
bool areKnownToBeWrong(const Tensor& repeats, int64_t total) {
  if (!repeats.is_cpu() || isPending(*repeats.unsafeGetTensorImpl())) return false;
  ThreadModeGuard bypass(ThreadMode::Bypass);
  return repeats.min().item<int64_t>() < 0 || repeats.sum().item<int64_t>() != total;
}

/// The greatest value, or -1 if any is negative. Nothing is launched for values that are ready.
int64_t readGreatest(const Tensor& values) {
  ThreadModeGuard mode(isPending(*values.unsafeGetTensorImpl()) ? threadMode() : ThreadMode::Eager);
  auto [least, greatest] = at::aminmax(values);
  return greatest.to(c10::kLong).masked_fill(least.lt(0), -1).item<int64_t>();
}

bool canCount(const Tensor& values, const Tensor& weights) {
  if (!isPlain(values) || values.dim() != 1 || values.numel() == 0 ||
      !c10::isIntegralType(values.scalar_type(), /*includeBool=*/false) ||
      c10::isBarebonesUnsignedType(values.scalar_type()))
    return false;
  // Eager refuses weights on a GPU if it has to be deterministic.
  return !weights.defined() ||
         (isPlain(weights) && weights.device() == values.device() && !weights.is_complex() &&
          weights.sizes().equals(values.sizes()) && !at::globalContext().deterministicAlgorithms());
}

/// It spares a flush if only the weights are pending, and on a GPU one of eager's two reads after a flush.
bool paysToCount(const Tensor& values, const Tensor& weights) {
  // Past this, the atomics on a few bins are slower than eager's, which are in shared memory.
  constexpr int64_t kMaxElementsOnGpu = 1 << 16;
  if (values.is_cuda() && values.numel() > kMaxElementsOnGpu) return false;
  if (isPending(*values.unsafeGetTensorImpl())) return values.is_cuda();
  return weights.defined() && isPending(*weights.unsafeGetTensorImpl());
}

TORCH_LIBRARY_FRAGMENT(bide, library) {
  library.def("check_bins(Tensor(a) bins, int columns) -> Tensor(a)", checkBins);
  library.def("valid_bins(Tensor self, int dim, Tensor index) -> Tensor");
  library.def("valid_repeats(Tensor self, int dim, Tensor index) -> Tensor");
  for (c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl("valid_bins", torch::dispatch(key, selectRow<kBadBins>));
    library.impl("valid_repeats", torch::dispatch(key, selectRow<kBadRepeats>));
  }
}

}  // namespace

bool decomposeRepeatInterleave(torch::jit::Stack& stack) {
  const Tensor& repeats = torch::jit::peek(stack, 0, 2).toTensor();
  int64_t total = stack.back().isInt() ? stack.back().toInt() : 0;
  c10::ScalarType dtype = repeats.scalar_type();
  if (total <= 0 || !isPlain(repeats) || repeats.dim() != 1 || repeats.numel() == 0 ||
      (dtype != c10::kLong && dtype != c10::kInt) || areKnownToBeWrong(repeats, total)) {
    return false;
  }
  Tensor ends = repeats.cumsum(0);
  ends = unless(repeats.lt(0).any().logical_or(ends.select(0, -1).ne(total)), ends, "bide::valid_repeats");
  Tensor owners = at::searchsorted(ends, at::arange(total, ends.options()), dtype == c10::kInt, /*right=*/true);
  // Wrong repeats must not be reported as a bad index instead.
  owners = owners.clamp_max(repeats.numel() - 1);
  torch::jit::drop(stack, 2);
  stack.emplace_back(std::move(owners));
  return true;
}

bool decomposeBincount(torch::jit::Stack& stack) {
  enum : uint8_t { kValues, kWeights, kLeast, kCount };
  std::span<c10::IValue> arguments = std::span(stack).last(kCount);
  const Tensor& values = arguments[kValues].toTensor();
  Tensor weights = arguments[kWeights].isTensor() ? arguments[kWeights].toTensor() : Tensor();
  if (!arguments[kLeast].isInt() || arguments[kLeast].toInt() < 0 || !canCount(values, weights) ||
      !paysToCount(values, weights))
    return false;
  at::AutoDispatchBelowADInplaceOrView belowAutograd;
  int64_t greatest = readGreatest(values);
  if (greatest < 0 || greatest >= INT32_MAX) return false;
  Tensor amounts = !weights.defined()                     ? at::ones(values.sizes(), values.options().dtype(c10::kLong))
                   : weights.scalar_type() == c10::kFloat ? weights
                                                          : weights.to(c10::kDouble);
  Tensor counts = at::zeros(std::max(greatest + 1, arguments[kLeast].toInt()), amounts.options());
  counts.index_add_(0, values.to(c10::kLong), amounts);
  torch::jit::drop(stack, kCount);
  stack.emplace_back(std::move(counts));
  return true;
}

}  // namespace bide
