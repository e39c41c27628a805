// The settings that an eager kernel reads besides its arguments.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

namespace bide {

/// Grad mode, the default dtype, determinism and, for library ops, the settings of cuBLAS, cuDNN and oneDNN.
class GlobalOpState {
 public:
  static GlobalOpState capture(bool withLibraries);

  uint64_t bits() const { return bits_; }
  c10::ScalarType defaultDtype() const;
  bool isDeterministic() const;
  /// Whether cuBLAS has PyTorch's default freedom in how it sums, with or without TF32.
  bool accumulatesMatmulsAsUsual() const;
  bool allowsTf32Matmuls() const;
  bool convolvesOnTensorCores(c10::ScalarType dtype) const;
  bool coversLibraries() const { return withLibraries_; }
  /// Whether `other` has the same values for those of these settings that all threads share.
  bool agreesWith(const GlobalOpState& other) const;

 private:
  friend class GlobalOpStateGuard;

  uint64_t bits_ = 0;
  bool withLibraries_ = false;
};

/// Puts recorded settings in force. Most are global, so only those that have changed since are touched.
class GlobalOpStateGuard {
 public:
  explicit GlobalOpStateGuard(const GlobalOpState& wanted);
  ~GlobalOpStateGuard();
  GlobalOpStateGuard(const GlobalOpStateGuard&) = delete;
  GlobalOpStateGuard& operator=(const GlobalOpStateGuard&) = delete;

 private:
  uint64_t wanted_;
  uint64_t before_;
};

}  // namespace bide
