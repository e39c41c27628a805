#include "tracer/dispatch/probe_policy.h"

#include <c10/core/InferenceMode.h>

#include <numeric>

#include "tracer/ops/op_meta.h"

namespace bide {
namespace {

/// One network has fewer shapes of convolution than this. Past it, the sizes of its inputs are changing.
constexpr int kShapesOfNetwork = 64;
/// A probe of operands this small costs less than a flush.
constexpr int64_t kFewElements = 1 << 18;
/// From here on, a probe could set the peak of memory.
constexpr double kLargeBytes = 16 << 20;
/// From here on, a real run might not fit where the compiled graph does.
constexpr double kHugeBytes = 1 << 30;
/// A small call keeps the sizes up to this.
constexpr int64_t kShortSize = 64;

/// No less than the largest operand, or the result of a broadcast or of a matmul.
double estimateLargestTensor(const OpCall& call) {
  c10::DimVector sizes;
  int64_t itemSize = 1;
  for (const at::Tensor* operand : call.operands) {
    sizes.resize(std::max(sizes.size(), operand->sizes().size()), 1);
    for (int64_t dim = 0; dim < operand->dim(); ++dim) sizes[dim] = std::max(sizes[dim], operand->size(-1 - dim));
    itemSize = std::max(itemSize, operand->element_size());
  }
  return std::accumulate(sizes.begin(), sizes.end(), static_cast<double>(itemSize),
                         [](double bytes, int64_t size) { return bytes * static_cast<double>(size); });
}

bool canShrink(const OpCall& call) { return call.op.takesAnySizes && call.key().sizeArguments().empty(); }

/// Other sizes, with the strides in the same order and gaps in the same places.
Layout resized(const Layout& layout, c10::function_ref<int64_t(int64_t)> resize) {
  Layout small = layout;
  std::ranges::transform(layout.sizes, small.sizes.begin(), resize);
  c10::SmallVector<size_t, 4> order(layout.sizes.size());
  std::iota(order.begin(), order.end(), 0);
  // Of equal strides, that of a size of 1 comes first, and so gets the same gap.
  std::ranges::sort(order, {}, [&](size_t dim) { return std::pair(layout.strides[dim], layout.sizes[dim]); });
  int64_t pastGap = 2;
  for (size_t dim : order) {
    std::optional<size_t> inner = innerDimension(layout, dim);
    if (layout.strides[dim] > 1) small.strides[dim] = inner ? small.strides[*inner] * small.sizes[*inner] : pastGap;
    if (layout.sizes[dim] > 1) pastGap = std::max(pastGap, small.strides[dim] * (small.sizes[dim] + 1));
  }
  return small;
}

}  // namespace

bool needsProbe(const OpCall& call, const ProbeContext& context) {
  // A bad index would end the CUDA context.
  if (call.op.random || (call.op.indexes && call.device.is_cuda())) return true;
  // The plan that cuDNN makes must be on the thread that will need it, unless the shapes do not come again.
  if (call.op.convolves && call.device.is_cuda() && context.timesLearned < kShapesOfNetwork) return true;
  // A cut would store all that autograd has saved, and the first step would need as much memory as eager's.
  if (call.device.is_cuda() && (context.isInTrainingStep || call.buildsAutogradGraph())) return true;
  if (call.device.is_cuda() && canShrink(call) && estimateLargestTensor(call) >= kHugeBytes) return true;
  // The ops that follow would find their operands ready and run eagerly, so each step would teach only one of them.
  if (std::ranges::all_of(call.operands, [](const at::Tensor* operand) { return operand->dim() == 0; })) return true;
  // Only its sizes are new. A real run would cut the graph, in every step of a loop whose sizes keep changing.
  int64_t elements = 0;
  for (const at::Tensor* operand : call.operands) elements += operand->numel();
  if (elements <= kFewElements) return context.timesLearned >= 1;
  return context.timesLearned >= 2 && context.hasPendingOps && !call.op.convolves;
}

torch::jit::Stack smallArguments(const OpCall& call, const ShapePattern& pattern, int sample) {
  if (!canShrink(call) || estimateLargestTensor(call) < kLargeBytes) return {};
  auto firstLong = std::ranges::upper_bound(pattern.sizes, kShortSize);
  auto resize = [&](int64_t size) {
    int64_t rank = std::ranges::lower_bound(pattern.sizes, size) - firstLong;
    return size <= kShortSize ? size : kShortSize + (8 * (rank + 1 + sample));
  };
  torch::jit::Stack arguments = copyArguments(call);
  bool shrinks = false;
  for (size_t i = 0; i < call.operands.size(); ++i) {
    const at::Tensor& real = *call.operands[i];
    Layout layout = resized(Layout::of(real), resize);
    shrinks |= 4 * layout.numel() <= real.numel();
    c10::InferenceMode likeReal(real.is_inference());
    at::Tensor small = tensorOver(nullptr, layout.span() * layout.itemSize(), call.device, layout, 0);
    small._set_conj(real.is_conj());
    setArgument(arguments, call.operandPlaceholders[i], std::move(small));
  }
  return shrinks ? arguments : torch::jit::Stack();
}

}  // namespace bide
