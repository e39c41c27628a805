// Tensors that `torch.utils.checkpoint` has saved. Unpacking the first of a checkpoint computes them all again, and
// unpacking the others only looks them up. So they can all be unpacked at once, after which their nodes are ordinary.
#pragma once

#include "tracer/autograd/backward_graph.h"

namespace bide {

/// Returns how many of the tasks, from the first on, have no hooks on their saved tensors any more. Their saved tensors
/// must not be needed by another pass.
size_t unpackFirstCheckpoint(std::span<const BackwardGraph::Task> tasks);

}  // namespace bide
