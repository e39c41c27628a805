// A convolution whose windows tile an image of a few channels, as in a vision transformer, is a matmul of the patches.
// cuDNN's tensor-core kernels need channels in eights, and are several times slower without.
#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <span>

namespace bide {

/// The layout in which cuDNN gives a convolution's results.
c10::MemoryFormat convolutionFormat(const at::Tensor& input, const at::Tensor& weight);

class PatchEmbedding {
 public:
  /// `options` are a convolution's arguments from `stride` to `groups`. Nothing for any call that eager would refuse.
  static std::optional<PatchEmbedding> of(const at::Tensor& input, const at::Tensor& weight,
                                          std::span<const c10::IValue> options);

  at::Tensor convolve() const;
  /// Whether it could be the result's gradient.
  bool fits(const at::Tensor& gradient) const;
  at::Tensor weightGradient(const at::Tensor& gradient) const;

 private:
  PatchEmbedding(at::Tensor input, at::Tensor weight);
  /// One in each row.
  at::Tensor patches() const;

  at::Tensor input_;
  at::Tensor weight_;
  c10::DimVector resultSizes_;
  /// Of eager's results.
  c10::MemoryFormat format_;
};

}  // namespace bide
