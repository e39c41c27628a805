// The settings that an eager kernel reads besides its arguments.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

namespace bide {

/// Grad mode, the default dtype, determinism and, for library ops, the settings of cuBLAS, cuDNN and oneDNN.
class Ambient {
 public:
  static Ambient capture(bool withLibraries);

  uint64_t bits() const { return bits_; }
  c10::ScalarType defaultDtype() const;
  bool isDeterministic() const;
  /// Whether cuBLAS has PyTorch's default freedom in how it sums, with or without TF32.
  bool sumsProductsAsUsual() const;
  bool allowsTf32Products() const;
  bool convolvesOnTensorCores(c10::ScalarType dtype) const;
  bool coversLibraries() const { return withLibraries_; }
  /// Whether `other` has the same values for those of these settings that all threads share.
  bool agreesWith(const Ambient& other) const;

 private:
  friend class AmbientGuard;

  uint64_t bits_ = 0;
  bool withLibraries_ = false;
};

/// Puts recorded settings in force. Most are global, so only those that have changed since are touched.
class AmbientGuard {
 public:
  explicit AmbientGuard(const Ambient& wanted);
  ~AmbientGuard();
  AmbientGuard(const AmbientGuard&) = delete;
  AmbientGuard& operator=(const AmbientGuard&) = delete;

 private:
  uint64_t wanted_;
  uint64_t before_;
};

}  // namespace bide
