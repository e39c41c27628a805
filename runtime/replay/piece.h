// Consecutive steps of a program that are launched as one graph.
#pragma once

#include "runtime/cuda/device_graph.h"
#include "runtime/replay/arena.h"
#include "runtime/replay/memory_plan.h"

namespace bide {

/// The device has refused a step, and nothing has been launched.
struct CaptureFailure : std::runtime_error {
  CaptureFailure(size_t step, const std::string& reason) : std::runtime_error(reason), step(step) {}
  size_t step;
};

class Piece {
 public:
  Piece(size_t begin, size_t end) : begin_(begin), end_(end) {}
  ~Piece() { discard(); }
  Piece(const Piece&) = delete;
  Piece& operator=(const Piece&) = delete;

  /// The steps that all graphs hold together.
  static int64_t stepsCaptured();

  size_t begin() const { return begin_; }
  size_t end() const { return end_; }
  bool isCaptured() const { return graph_ != nullptr; }

  /// The frame must have an address for every slot of the steps. Throws `CaptureFailure`.
  void capture(const Frame& frame, const MemoryPlan& memory, const Arena& arena, char* base);
  /// Gives the kernels and copies this run's arguments. The calls' must be as they were. Throws `CaptureFailure`.
  void update(const Frame& frame);
  void launch(c10::Stream stream);
  void discard();

 private:
  struct Launch {
    size_t step;
    /// Null if it had nothing to do.
    gpu::DeviceGraph::Node node;
    gpu::DeviceGraph::Launch arguments;
  };
  struct Copy {
    size_t step;
    int to;
    /// Negative for a staged result.
    int from;
    gpu::DeviceGraph::Node node;
    gpu::DeviceGraph::Copy arguments;
  };

  void addCall(const std::shared_ptr<const Frame>& frame, size_t step, const MemoryPlan& memory, char* base,
               const std::optional<gpu::Queue>& queue);
  void addCopy(size_t step, int to, int from, gpu::DeviceGraph::Copy arguments);

  size_t begin_;
  size_t end_;
  /// What calls allocated without the survey having foreseen it.
  std::vector<c10::DataPtr> held_;
  std::unique_ptr<gpu::DeviceGraph> graph_;
  std::vector<Launch> launches_;
  std::vector<Copy> copies_;
  std::map<Counter*, int64_t> counts_;
  std::vector<int64_t> words_;
};

}  // namespace bide
