// Where a graph ends when nothing reads it: between the steps of a loop, or before it holds too much.
#pragma once

#include "tracer/graph.h"

namespace bide {

class Cuts {
 public:
  using Question = c10::function_ref<bool()>;

  /// Why the graph should be flushed before this op, or null. The op's `signature` need not be known.
  const char* reasonBefore(const Graph& graph, c10::Device device, const Signature* signature,
                           Question buildsAutogradGraph);
  /// Notes an op that has been recorded, and the bytes of the inputs that it brought.
  void note(Question buildsAutogradGraph, int64_t inputBytes);

  bool isInTrainingStep() const { return tracksGradients_; }
  bool sawBackward() const { return sawBackward_; }

 private:
  bool tracksGradients_ = false;
  bool sawBackward_ = false;
  int64_t unscannedBytes_ = 0;
};

}  // namespace bide
