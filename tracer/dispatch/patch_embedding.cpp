#include "tracer/dispatch/patch_embedding.h"

#include <ATen/Context.h>

#include "tracer/ops/op_call.h"

namespace bide {
namespace {

constexpr int64_t kChannelsAtOnce = 8;
/// With a smaller patch, the matmul has too few terms for tensor cores.
constexpr int64_t kMinTerms = 16;

bool holds(const c10::IValue& list, c10::IntArrayRef wanted) {
  auto isSame = [](const c10::IValue& item, int64_t number) { return item.isInt() && item.toInt() == number; };
  return std::ranges::equal(list.toListRef(), wanted, isSame);
}

}  // namespace

c10::MemoryFormat convolutionFormat(const at::Tensor& input, const at::Tensor& weight) {
  c10::MemoryFormat format = input.suggest_memory_format();
  return format != c10::MemoryFormat::Contiguous ? format : weight.suggest_memory_format();
}

PatchEmbedding::PatchEmbedding(at::Tensor input, at::Tensor weight)
    : input_(std::move(input)),
      weight_(std::move(weight)),
      resultSizes_{input_.size(0), weight_.size(0)},
      format_(convolutionFormat(input_, weight_)) {
  for (int64_t dim = 2; dim < input_.dim(); ++dim) resultSizes_.push_back(input_.size(dim) / weight_.size(dim));
}

std::optional<PatchEmbedding> PatchEmbedding::of(const at::Tensor& input, const at::Tensor& weight,
                                                 std::span<const c10::IValue> options) {
  enum : uint8_t { kStride, kPadding, kDilation, kTransposed, kOutputPadding, kGroups };
  // In float32, cuDNN may use tensor cores where a matmul may not.
  bool isNarrow = input.scalar_type() == c10::kHalf || input.scalar_type() == c10::kBFloat16;
  if (!isNarrow || !isPlain(input) || !isPlain(weight) || input.dim() < 4 || input.dim() > 5 ||
      weight.dim() != input.dim() || weight.dtype() != input.dtype() || weight.device() != input.device() ||
      weight.numel() == 0 || weight.size(1) != input.size(1) || input.size(1) % kChannelsAtOnce == 0)
    return std::nullopt;
  c10::IntArrayRef window = weight.sizes().slice(2);
  c10::DimVector zeros(window.size(), 0);
  c10::DimVector ones(window.size(), 1);
  bool tiles = holds(options[kStride], window) && holds(options[kPadding], zeros) && holds(options[kDilation], ones) &&
               !options[kTransposed].toBool() && holds(options[kOutputPadding], zeros) && options[kGroups].isInt() &&
               options[kGroups].toInt() == 1;
  if (!tiles || c10::IntArrayRef(ones) == window || weight.numel() < kMinTerms * weight.size(0)) return std::nullopt;
  PatchEmbedding embedding(input, weight);
  // Eager's other kernels do not keep channels last.
  bool knowsFormat = embedding.format_ == c10::MemoryFormat::Contiguous ||
                     (input.dim() == 4 && at::globalContext().userEnabledCuDNN());
  if (!knowsFormat || c10::multiply_integers(embedding.resultSizes_) == 0) return std::nullopt;
  return embedding;
}

at::Tensor PatchEmbedding::patches() const {
  at::Tensor windows = input_;
  for (int64_t dim = 2; dim < input_.dim(); ++dim) windows = windows.unfold(dim, weight_.size(dim), weight_.size(dim));
  return windows.movedim(1, input_.dim() - 1).reshape({-1, weight_.numel() / weight_.size(0)});
}

at::Tensor PatchEmbedding::convolve() const {
  c10::DimVector sizes(resultSizes_);
  std::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
  return patches().mm(weight_.flatten(1).t()).view(sizes).movedim(-1, 1).clone(format_);
}

bool PatchEmbedding::fits(const at::Tensor& gradient) const {
  return gradient.sizes().equals(resultSizes_) && gradient.dtype() == input_.dtype() &&
         gradient.device() == input_.device();
}

at::Tensor PatchEmbedding::weightGradient(const at::Tensor& gradient) const {
  at::Tensor rows = gradient.movedim(1, -1).reshape({-1, weight_.size(0)});
  return rows.t().mm(patches()).view(weight_.sizes()).clone(format_);
}

}  // namespace bide
