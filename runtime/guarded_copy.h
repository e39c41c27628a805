// For BIDE_GUARD: a kernel runs on copies of its buffers, each between guard bytes, so an overrun harms nothing.
#pragma once

#include <ATen/core/Tensor.h>

namespace bide {

class Overrun final : public std::runtime_error {
  using runtime_error::runtime_error;
};

class GuardedCopy {
 public:
  GuardedCopy(void* original, int64_t bytes, c10::Device device);

  void* original() const { return original_.data_ptr(); }
  void* address() const { return copy_.data_ptr(); }
  /// Throws `Overrun` if a guard byte has changed.
  void check(const std::string& kernel) const;
  void copyBack() const { original_.copy_(copy_); }

 private:
  at::Tensor original_;
  at::Tensor whole_;
  at::Tensor copy_;
};

}  // namespace bide
