// Where a graph ends when nothing reads it: between the steps of a loop, or before it holds too much.
#pragma once

#include "tracer/graph.h"
#include "tracer/invocation.h"

namespace bide {

class Cuts {
 public:
  /// Why the graph should be flushed before this op, or null.
  const char* reasonBefore(const Graph& graph, const Invocation& call, const Signature& signature);
  /// Notes an op that has been recorded, and the bytes of the inputs that it brought.
  void note(const Invocation& call, int64_t inputBytes);

 private:
  bool tracksGradients_ = false;
  bool sawBackward_ = false;
  int64_t unscannedBytes_ = 0;
};

}  // namespace bide
