// How the tracer treats each op. An op is deferred unless its schema, its tags or a list here speak against that.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "runtime/base/metrics.h"
#include "tracer/ops/kernel_override.h"

namespace bide {

/// Whether a number is part of the program, or an argument of each run.
enum class NumberUse : uint8_t {
  Constant,
  RunTime,
  ConstantIfOne,
  ConstantIfRound,
  /// An integer decides the shape of a result, from which alone the compiler learns of it.
  Size,
  /// Likewise, but the kernel needs it too.
  SizeAndRunTime,
};

inline constexpr const char* kBadBins = "replicate: bins must not decrease, nor end past the columns";
inline constexpr const char* kBadRepeats =
    "repeat_interleave: repeats must not be negative, and must add up to output_size";
inline constexpr const char* kBadProbabilities = "all elements of input and target should be between 0 and 1";

/// Calls an op on the arguments on a stack.
using RunKernel = c10::function_ref<void(torch::jit::Stack&)>;
/// Records an op as several others, or declines with false. It may `record` the op itself, with other arguments.
using Decomposition = bool (*)(torch::jit::Stack&, RunKernel record);

struct OpInfo {
  struct Argument {
    bool written;
    NumberUse numbers;
  };

  explicit OpInfo(const c10::OperatorHandle& handle);

  bool isOverriddenOn(c10::DeviceType device) const { return overrides.isOverridden(handle, device); }
  bool callsLibraryOn(bool cuda) const { return library || (cuda && usesCub); }
  Counter* counterOn(bool cuda) const { return callsLibraryOn(cuda) ? &counterOf(Metric::LibraryCalls) : counter; }

  c10::OperatorHandle handle;
  OverrideCheck overrides;
  /// Such as "add.Tensor", and "add" for both it and "add_.Scalar".
  std::string name;
  std::string baseName;
  std::vector<Argument> arguments;
  std::optional<int> generator;
  /// The flag that makes it read its own results, to raise an error.
  std::optional<int> checksErrors;

  /// Counts its eager kernel's runs. Null for ops that compute nothing.
  Counter* counter = nullptr;

  bool deferrable = false;
  /// Neither ATen's nor Bide's, so it may write any argument, unless a fake kernel vouches for its schema.
  bool foreign = false;
  /// A foreign op has been seen to do what a graph cannot hold, and is not tried again.
  mutable std::atomic<bool> staysEager = false;
  bool collective = false;
  /// It comes down to ATen's ops and collectives, as torch.distributed's functional ops do.
  bool wrapsCollective = false;
  /// The op of a collective's node.
  bool standsForCollective = false;
  bool library = false;
  bool convolves = false;
  /// It is cuDNN's RNN, which returns an operand and views of one storage, and is not tried on zeros.
  bool recurs = false;
  /// It is a CTC loss, whose errors and sizes depend on lists of lengths that are run-time numbers.
  bool takesLengths = false;
  bool alwaysFallsBack = false;
  bool capturable = true;
  /// On CUDA, its eager kernel is a call of CUB.
  bool usesCub = false;
  /// Each result depends on the same element of each operand, so a result may be an operand.
  bool elementwise = false;
  /// Its errors depend only on how its sizes compare, and each size of a result is an operand's or, for `cat`, a sum.
  bool takesAnySizes = false;
  bool random = false;
  /// Reads or writes at positions that a tensor gives.
  bool indexes = false;
  bool scatters = false;
  /// Fails on the CPU if an integer divisor is zero.
  bool divides = false;
  /// Its numbers are bounds, which eager's kernels treat in many ways if they are NaN.
  bool clamps = false;
  /// It sums along a dimension that its result keeps.
  bool normalizes = false;
  /// What `item()` comes down to.
  bool readsValue = false;
  /// What an index out of range stands for, in an op that exists only to report something else.
  const char* badIndexMessage = nullptr;
  /// As eager's kernel does. Otherwise that message is a ValueError.
  bool raisesRuntimeError = false;
  Decomposition decompose = nullptr;
};

/// The base names of ops that can be deferred, each as "generated", "library" or "eager".
std::map<std::string, const char*> deferredOps();
/// Whether an op only makes views or calls other ops, so that the tracer can leave it alone.
bool isTransparent(const c10::OperatorHandle& op);
/// Whether a composite op, which is not seen below autograd, reads memory itself: its arguments' or its own results'.
/// These are the ones in libtorch whose code calls `const_data_ptr`, builds a TensorIterator or calls a dispatch stub.
bool readsHostMemory(const c10::OperatorHandle& op);

}  // namespace bide
