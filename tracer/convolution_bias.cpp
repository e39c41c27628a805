#include "tracer/convolution_bias.h"

#include "tracer/tracer.h"

namespace bide {
namespace {

bool isOnGpu(const at::Tensor& tensor) {
  TracerLock lock;
  return isPlain(tensor) && tensor.is_floating_point() && tensor.numel() != 0 &&
         (tensor.is_cuda() || Tracer::get().settings().simulateGpu);
}

}  // namespace

bool convolveThenAddBias(torch::jit::Stack& stack, RunKernel record) {
  enum : uint8_t { kInput, kWeight, kBias, kTransposed = 6, kGroups = 8, kCount };
  std::span<c10::IValue> arguments = std::span(stack).last(kCount);
  if (!arguments[kBias].isTensor() || !arguments[kGroups].isInt()) return false;
  at::Tensor bias = arguments[kBias].toTensor();
  const at::Tensor& input = arguments[kInput].toTensor();
  const at::Tensor& weight = arguments[kWeight].toTensor();
  if (!bias.defined() || !isOnGpu(input) || !isPlain(bias) || weight.dim() < 3) return false;
  int64_t channels = arguments[kTransposed].toBool() ? weight.size(1) * arguments[kGroups].toInt() : weight.size(0);
  // Any mistake is for the convolution to report.
  if (!bias.sizes().equals(channels) || bias.dtype() != input.dtype() || bias.device() != input.device()) return false;
  c10::DimVector shape(weight.dim() - 1, 1);
  shape[0] = channels;
  arguments[kBias] = {};
  record(stack);
  stack.back().toTensor().add_(bias.view(shape));
  return true;
}

bool sumBiasGradientApart(torch::jit::Stack& stack, RunKernel record) {
  constexpr size_t kArguments = 11;
  at::Tensor gradient = torch::jit::peek(stack, 0, kArguments).toTensor();
  c10::List<bool> wanted = stack.back().toBoolList();
  if (!wanted.get(2) || !(wanted.get(0) || wanted.get(1)) || !gradient.defined() || !isOnGpu(gradient)) return false;
  stack.back() = c10::List<bool>{wanted.get(0), wanted.get(1), false};
  record(stack);
  c10::DimVector dims{0};
  for (int64_t dim = 2; dim < gradient.dim(); ++dim) dims.push_back(dim);
  stack.back() = gradient.sum(dims);
  return true;
}

}  // namespace bide
