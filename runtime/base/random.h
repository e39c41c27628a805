// Places in the Philox streams of CUDA generators.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

namespace bide {

struct PhiloxState {
  uint64_t seed;
  uint64_t offset;
};

/// Moves the generator on, as a kernel that draws `increment` numbers a thread would, and returns where it stood.
PhiloxState reserveDraws(at::Generator generator, uint64_t increment);

/// Puts a generator in a saved state for one eager kernel, and then back.
class PhiloxGuard {
 public:
  PhiloxGuard(at::Generator generator, PhiloxState state);
  ~PhiloxGuard();
  PhiloxGuard(const PhiloxGuard&) = delete;
  PhiloxGuard& operator=(const PhiloxGuard&) = delete;

 private:
  at::Generator generator_;
  PhiloxState before_;
};

/// Where the default generator of a device stands, be that the CPU or a GPU.
class GeneratorPlace {
 public:
  explicit GeneratorPlace(c10::Device device);
  /// Takes back the draws that have been made since.
  void restore();

 private:
  at::Generator generator_;
  PhiloxState onGpu_{};
  at::Tensor onCpu_;
};

}  // namespace bide
