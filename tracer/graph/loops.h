// Finds the loops of a program in its graph, where they lie unrolled.
#pragma once

#include "tracer/graph/graph.h"

namespace bide {

/// Nodes whose ops come round several times, with any sizes.
struct Loop {
  int first;
  int period;
  int rounds;
  /// A hash of the ops of one round.
  size_t identity;
};

/// In order, and none within another.
std::vector<Loop> findLoops(const Graph& graph);

}  // namespace bide
