// A graph for the simulator. As a CUDA graph does, it keeps every argument as it was given, until it is updated.
#pragma once

#include "runtime/cuda/device_graph.h"

namespace bide {

std::unique_ptr<gpu::DeviceGraph> beginSimulatedGraph();

}  // namespace bide
