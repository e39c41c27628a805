// The ops that are recorded as several others.
#pragma once

#include "tracer/ops/op_info.h"

namespace bide {

/// Null for an op that is recorded as it is.
Decomposition decompositionOf(const OpInfo& op);

}  // namespace bide
