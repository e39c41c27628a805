// What lets cuDNN's RNNs and the CTC loss wait in the graph.
#pragma once

#include "tracer/ops/op_info.h"

namespace bide {

/// All of a device's RNNs draw their dropout from one state. This leaves it out of a call that draws nothing, and keeps
/// the calls that draw in order across streams.
bool decomposeRecurrence(torch::jit::Stack& stack, RunKernel record);

/// These read lengths that are given as tensors, and record the overloads that take lists.
bool decomposeCtcLoss(torch::jit::Stack& stack, RunKernel record);
bool decomposeCtcLossBackward(torch::jit::Stack& stack, RunKernel record);

/// For a composite of the CTC loss, which itself reads only its lengths. Puts those out of the graph's reach, so that
/// the rest of it can be recorded. False if it has to run eagerly.
bool readyCtcLengths(const OpInfo& op, torch::jit::Stack& stack);

}  // namespace bide
