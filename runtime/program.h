// A compiled graph, ready to run any number of times.
#pragma once

#include "codegen/interface.h"
#include "runtime/base/eager_op.h"
#include "runtime/check_schedule.h"
#include "runtime/cuda/driver.h"

namespace bide {

class Replay;

struct Program {
  struct Node {
    std::shared_ptr<const EagerOp> op;
    int firstScalar;
    /// It goes straight to cuBLASLt.
    bool isMatmul;
  };

  /// `ops` are those of the trace's nodes. `backwardChecks` are as `CheckSchedule` takes them.
  Program(const compiler::Trace& trace, compiler::Plan compiled, std::span<const std::shared_ptr<const EagerOp>> ops,
          const compiler::Target& target, c10::Device device, std::span<const int> backwardChecks = {});

  compiler::Target target;
  c10::Device device;
  compiler::Plan plan;
  std::vector<Node> nodes;
  /// The nodes that eager kernels run, other than those of libraries.
  std::vector<int> fallbacks;
  size_t scalarCount;
  /// Whether its ops were recorded under different global settings.
  bool mixesSettings = false;
  /// For each step, on CUDA: its kernel, if it has one.
  std::vector<std::shared_ptr<gpu::Function>> functions;
  /// As `scheduleCollectives` returns them.
  std::map<size_t, size_t> dueSteps;
  CheckSchedule checks;
  /// The steps before this one leave the inputs as they were, and can be taken again.
  size_t firstInputWrite;
  /// For each step: how many nodes supply what it and the steps before it need.
  std::vector<int> nodesNeeded;
  /// Small results, such as a loss, that are finished well before the end: the last step that writes each, and its
  /// buffer, in order.
  std::vector<std::pair<size_t, int>> earlyResults;
  /// What its runs have learned. It comes last, so that its graphs go before their kernels.
  mutable std::shared_ptr<Replay> replay;
};

}  // namespace bide
