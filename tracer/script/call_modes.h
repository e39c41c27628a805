// The state of a thread and of the process, other than the arguments, that decides what an op does.
#pragma once

#include <c10/core/ScalarType.h>

#include <vector>

namespace bide {

/// What `no_grad` and `autocast` set, which may change in the course of a call.
struct DispatchMode {
  static DispatchMode current();
  void apply() const;
  bool autocasts() const;
  bool operator==(const DispatchMode&) const = default;

  uint64_t includedKeys;
  uint64_t excludedKeys;
  bool tracksGradients;
  bool isInference;
  bool cachesCasts;
  c10::ScalarType cpuCasts;
  c10::ScalarType cudaCasts;
};

/// Adds all that could change the types and layouts that ops return. False if something, such as a `TorchFunctionMode`
/// or `vmap`, stands between Python and the dispatcher.
bool appendCallModes(std::vector<int64_t>& key);

}  // namespace bide
