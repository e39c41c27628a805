// How `auto` learns what a new call returns: from its real run, which costs nothing extra but ends the graph, or from
// a probe, which is an extra run on zeros.
#pragma once

#include "tracer/ops/shape_pattern.h"

namespace bide {

struct ProbeContext {
  /// For how many other sizes such a call has been learned.
  int timesLearned;
  bool isInTrainingStep;
  bool hasPendingOps;
};

bool needsProbe(const OpCall& call, const ProbeContext& context);

/// Two samples confirm a `ShapeRule`.
inline constexpr int kSmallProbes = 2;
/// For a call whose probe would take much memory: the arguments of a small call of its pattern, with tensors that have
/// none. Empty for any other call.
torch::jit::Stack smallArguments(const OpCall& call, const ShapePattern& pattern, int sample);

}  // namespace bide
