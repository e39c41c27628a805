#include "tracer/dispatch/decompose_convolution.h"

#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/convolution.h>

#include "tracer/dispatch/patch_embedding.h"
#include "tracer/record/tracer.h"

namespace bide {
namespace {

/// cuBLASLt does not share out the terms of a batched product, so each is kept short.
constexpr int64_t kPositionsPerProduct = 256;

/// On a GPU, unless the user wants the op's own kernel.
bool mayDecompose(const char* op, const at::Tensor& tensor) {
  TracerLock lock;
  const Settings& settings = Tracer::get().settings();
  return isPlain(tensor) && tensor.is_floating_point() && tensor.numel() != 0 && settings.runsGpuKernels() &&
         tensor.device().type() == settings.device && !settings.fallbacks.contains(op);
}

/// The arguments of convolution_backward.
struct Backward {
  enum : uint8_t {
    kGradient,
    kInput,
    kWeight,
    kStride = 4,
    kPadding,
    kDilation,
    kTransposed,
    kGroups = 9,
    kCount = 11
  };

  explicit Backward(const torch::jit::Stack& stack)
      : arguments(stack.end() - kCount, stack.end()), gradient(arguments[kGradient].toTensor()) {}

  /// Zero for a list that is no pair, or has symbolic sizes.
  int64_t along(size_t argument, int64_t axis) const {
    c10::ArrayRef<c10::IValue> items = arguments[argument].toListRef();
    return items.size() == 2 && items[axis].isInt() ? items[axis].toInt() : 0;
  }

  /// With a padding that keeps the size, so that the gradient's convolution shares the plan of the forward one.
  bool isDepthwiseWithUnitStride() const {
    const at::Tensor& input = arguments[kInput].toTensor();
    const at::Tensor& weight = arguments[kWeight].toTensor();
    if (!isPlain(input) || !isPlain(weight) || input.dim() != 4 || weight.dim() != 4 ||
        !input.sizes().equals(gradient.sizes()) || arguments[kTransposed].toBool() || !arguments[kGroups].isInt()) {
      return false;
    }
    int64_t groups = arguments[kGroups].toInt();
    auto keepsSize = [&](int64_t axis) {
      int64_t padding = along(kPadding, axis);
      return along(kStride, axis) == 1 && padding > 0 &&
             2 * padding == along(kDilation, axis) * (weight.size(2 + axis) - 1);
    };
    // Elsewhere, eager's gradient need not have the layout of the input or the weight.
    bool keepsLayout = at::globalContext().userEnabledCuDNN() && input.scalar_type() != c10::kDouble;
    return groups > 1 && groups == input.size(1) && keepsSize(0) && keepsSize(1) && keepsLayout;
  }

  at::Tensor convolveWithMirroredWeight() const {
    const at::Tensor& weight = arguments[kWeight].toTensor();
    c10::MemoryFormat format = convolutionFormat(arguments[kInput].toTensor(), weight);
    at::Tensor result = at::convolution(gradient.contiguous(format), weight.flip({2, 3}).contiguous(format), {}, {1, 1},
                                        arguments[kPadding].toIntVector(), arguments[kDilation].toIntVector(),
                                        /*transposed=*/false, {0, 0}, arguments[kGroups].toInt());
    return result.contiguous(format);
  }

  /// cuDNN gives such a weight's gradient to a few blocks, and takes 10 to 170 times as long as reading the images.
  bool mixesFewChannelsOfLargeImages() const {
    constexpr int64_t kMaxWeights = 32L * 32;
    constexpr int64_t kMinPositions = 16 * kPositionsPerProduct;
    const at::Tensor& input = arguments[kInput].toTensor();
    const at::Tensor& weight = arguments[kWeight].toTensor();
    if (!isPlain(input) || !isPlain(weight) || input.dim() != 4 || weight.dim() != 4 || gradient.dim() != 4 ||
        arguments[kTransposed].toBool() || !arguments[kGroups].isInt() || arguments[kGroups].toInt() != 1)
      return false;
    auto isPointwise = [&](int64_t axis) {
      return along(kStride, axis) == 1 && weight.size(2 + axis) == 1 && gradient.size(2 + axis) == input.size(2 + axis);
    };
    // The products are rounded before they are summed, which 16 bits would not stand.
    auto suits = [](const at::Tensor& tensor) { return tensor.scalar_type() == c10::kFloat && tensor.is_contiguous(); };
    return isPointwise(0) && isPointwise(1) && suits(input) && suits(gradient) && suits(weight) &&
           weight.suggest_memory_format() == c10::MemoryFormat::Contiguous && gradient.size(0) == input.size(0) &&
           weight.size(0) == gradient.size(1) && weight.size(1) == input.size(1) && weight.numel() <= kMaxWeights &&
           input.size(2) * input.size(3) >= kMinPositions && input.size(2) * input.size(3) % kPositionsPerProduct == 0;
  }

  at::Tensor multiplyImages() const {
    auto inRuns = [](const at::Tensor& x) {
      return x.view({x.size(0), x.size(1), -1, kPositionsPerProduct}).transpose(1, 2).flatten(0, 1);
    };
    at::Tensor products = inRuns(gradient).bmm(inRuns(arguments[kInput].toTensor()).mT());
    return at::_unsafe_view(products.sum(0), arguments[kWeight].toTensor().sizes());
  }

  std::optional<PatchEmbedding> patchEmbedding() const {
    std::optional<PatchEmbedding> embedding = PatchEmbedding::of(
        arguments[kInput].toTensor(), arguments[kWeight].toTensor(), std::span(arguments).subspan(kStride));
    return embedding && embedding->fits(gradient) ? embedding : std::nullopt;
  }

  torch::jit::Stack arguments;
  at::Tensor gradient;
};

}  // namespace

bool decomposeConvolution(torch::jit::Stack& stack, RunKernel record) {
  enum : uint8_t { kInput, kWeight, kBias, kStride, kTransposed = 6, kGroups = 8, kCount };
  std::span<c10::IValue> arguments = std::span(stack).last(kCount);
  const at::Tensor& input = arguments[kInput].toTensor();
  const at::Tensor& weight = arguments[kWeight].toTensor();
  if (!arguments[kGroups].isInt() || !weight.defined() || weight.dim() < 3 || !mayDecompose("convolution", input))
    return false;
  at::Tensor bias = arguments[kBias].isTensor() ? arguments[kBias].toTensor() : at::Tensor();
  int64_t channels = arguments[kTransposed].toBool() ? weight.size(1) * arguments[kGroups].toInt() : weight.size(0);
  // Any mistake is for the convolution to report.
  if (bias.defined() && (!isPlain(bias) || !bias.sizes().equals(channels) || bias.dtype() != input.dtype() ||
                         bias.device() != input.device()))
    return false;
  c10::DimVector shape(weight.dim() - 1, 1);
  shape[0] = channels;
  if (std::optional<PatchEmbedding> embedding = PatchEmbedding::of(input, weight, arguments.subspan(kStride))) {
    torch::jit::drop(stack, kCount);
    stack.emplace_back(embedding->convolve());
  } else {
    if (!bias.defined()) return false;
    arguments[kBias] = {};
    record(stack);
  }
  if (bias.defined()) stack.back().toTensor().add_(bias.view(shape));
  return true;
}

bool decomposeConvolutionBackward(torch::jit::Stack& stack, RunKernel record) {
  Backward call(stack);
  c10::List<bool> wanted = stack.back().toBoolList();
  if (!call.gradient.defined() || !mayDecompose("convolution_backward", call.gradient)) return false;
  // But for a patch embedding, which is checked in full, eager's own call stays and reports any mistake.
  bool mirrors = wanted.get(0) && wanted.get(1) && call.isDepthwiseWithUnitStride();
  bool sums = wanted.get(2) && (wanted.get(0) || wanted.get(1));
  bool multiplies = wanted.get(0) && wanted.get(1) && call.mixesFewChannelsOfLargeImages();
  std::optional<PatchEmbedding> embedding = wanted.get(1) ? call.patchEmbedding() : std::nullopt;
  if (!mirrors && !sums && !multiplies && !embedding) return false;
  if (embedding && !wanted.get(0)) {
    torch::jit::drop(stack, Backward::kCount);
    stack.insert(stack.end(), wanted.size(), at::Tensor());
  } else {
    stack.back() = c10::List<bool>{wanted.get(0) && !mirrors, wanted.get(1) && !multiplies && !embedding, false};
    record(stack);
  }
  if (embedding) stack.end()[-2] = embedding->weightGradient(call.gradient);
  if (multiplies) stack.end()[-2] = call.multiplyImages();
  if (mirrors) stack.end()[-3] = call.convolveWithMirroredWeight();
  if (!sums) return true;
  c10::DimVector dims{0};
  for (int64_t dim = 2; dim < call.gradient.dim(); ++dim) dims.push_back(dim);
  stack.back() = call.gradient.sum(dims);
  return true;
}

}  // namespace bide
