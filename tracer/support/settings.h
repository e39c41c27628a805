// What an open scope asks for.
#pragma once

#include <c10/core/DeviceType.h>

#include <optional>
#include <set>
#include <string>

namespace bide {

enum class Policy : uint8_t { Auto, Always, Never };

struct Settings {
  c10::DeviceType device = c10::DeviceType::CPU;
  /// Defers only the ops that the `bide` device passes on to `device`.
  bool forBideDevice = false;
  /// Holds whenever no other scope is open.
  bool standing = false;
  /// Lets a region be replayed on a GPU where no scope is open, and defers nothing, so no op has to be intercepted.
  bool onlyReplays = false;
  Policy policy = Policy::Auto;
  /// Whether calls of modules that repeat are replayed without their Python.
  Policy skipsPython = Policy::Auto;
  /// Whether matmuls become kernels for a GPU's tensor cores, and whether those may use sm_90's instructions.
  Policy generatesMatmuls = Policy::Auto;
  bool allowsWgmma = true;
  bool check = false;
  /// Puts guard bytes round the buffers of each generated kernel.
  bool guard = false;
  /// Launches the programs that repeat as graphs, over an arena.
  bool cudaGraphs = true;
  /// Runs a GPU's kernels on CPU tensors, by simulation.
  bool simulateGpu = false;
  /// The ops that keep their eager kernels, such as "add" or "add.Tensor".
  std::set<std::string> fallbacks;
  /// Where to save each traced graph, if anywhere.
  std::string dumpFolder;
  std::string cacheFolder;
  /// Tells one scope from another.
  int64_t scope = 0;

  bool runsGpuKernels() const { return device == c10::DeviceType::CUDA || simulateGpu; }
  bool compilesLike(const Settings& other) const {
    return simulateGpu == other.simulateGpu && fallbacks == other.fallbacks &&
           generatesMatmuls == other.generatesMatmuls && allowsWgmma == other.allowsWgmma;
  }
};

/// Nothing if BIDE_DISABLE is set. Throws if a variable has a wrong value.
std::optional<Settings> settingsFromEnvironment(c10::DeviceType device, std::optional<Policy> policy);

}  // namespace bide
