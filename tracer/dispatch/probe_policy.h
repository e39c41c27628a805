// How `auto` learns what a new call returns: from its real run, which costs nothing extra but ends the graph, or from
// a probe, which is an extra run on zeros.
#pragma once

#include "tracer/ops/op_call.h"

namespace bide {

struct ProbeContext {
  /// For how many other sizes such a call has been learned.
  int timesLearned;
  bool isInTrainingStep;
  bool hasPendingOps;
};

bool needsProbe(const OpCall& call, const ProbeContext& context);

}  // namespace bide
