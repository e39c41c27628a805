// The settings that an eager kernel reads besides its arguments.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <stdexcept>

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

/// The op has to be run again, by the thread that runs Python.
struct SettingsChanged : std::runtime_error {
  SettingsChanged() : std::runtime_error("a global setting changed while it ran") {}
};

/// Says that Python runs beside this thread, and may change a shared setting at any moment. Meanwhile, a guard throws
/// `SettingsChanged` where it would change one.
class BesidePython {
 public:
  explicit BesidePython(bool holds);
  ~BesidePython();
  BesidePython(const BesidePython&) = delete;
  BesidePython& operator=(const BesidePython&) = delete;
};

/// Puts recorded settings in force. Most are global, so only those that have changed since are touched.
class GlobalOpStateGuard {
 public:
  explicit GlobalOpStateGuard(const GlobalOpState& wanted);
  ~GlobalOpStateGuard();
  GlobalOpStateGuard(const GlobalOpStateGuard&) = delete;
  GlobalOpStateGuard& operator=(const GlobalOpStateGuard&) = delete;

  /// Beside Python, throws `SettingsChanged` unless they are still in force.
  void confirm() const;

 private:
  GlobalOpState wanted_;
  uint64_t before_;
};

}  // namespace bide
