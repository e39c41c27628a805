// Runs a graph op by op on the launch thread while it is still being recorded, where no program is to be expected.
//
// Python then pays only for recording, and the GPU does not wait for the flush. Unlike an early launch, it makes no
// guess: it runs what has been recorded, updates included, and the flush does the rest, and deals with any failure.
#pragma once

#include <deque>

#include "tracer/execute/launch_thread.h"
#include "tracer/execute/op_by_op.h"

namespace bide {

class RunAhead final : public Steps {
 public:
  /// Has later graphs that begin like this one run ahead, or not. It has run op by op.
  static void notePath(const Graph& graph, bool sizesChange);
  /// No graph that begins like this one will, since it has a program.
  static void noteProgram(const Graph& graph);
  static bool isDue(const Graph& graph);

  RunAhead(c10::Stream stream, bool simulates) BIDE_NEEDS_LOCK;
  ~RunAhead() override;

  /// Hands over the new nodes. A temporary that no tensor holds must have had its last use.
  void follow(const Graph& graph) BIDE_NEEDS_LOCK;
  /// Whether the graph could still start afresh. It depends on the recording alone, not on how far the thread is.
  bool isReversible() const { return isReversible_; }
  /// Waits for what has been handed over, and gives the buffers their memory.
  HeadStart finish(const Graph& graph);

  void advance(size_t end, c10::Stream stream) override;
  size_t stepsTaken() const override { return taken_; }
  std::pair<size_t, size_t> rangeOf(size_t step) const override { return {step, step + 1}; }
  bool touchesGlobalState(size_t step) const override;

 private:
  struct Slot {
    void* address;
    int64_t bytes;
    /// Null for an input, unless it has been dropped.
    c10::DataPtr owned;
  };
  /// All that the thread needs of a node, since the graph's vectors move as they grow.
  struct Task {
    const OpMeta* meta = nullptr;
    c10::SmallVector<std::pair<Slot*, int64_t>, 4> operands;
    c10::SmallVector<Slot*, 2> results;
    c10::SmallVector<int64_t, 4> scalars;
    c10::SmallVector<Slot*, 2> freedBefore;
    bool canRunAgain = true;
    Task* next = nullptr;
  };

  void addTask(const Graph& graph);
  void freeDropped(const Graph& graph, size_t firstNewTask);
  void take(Task& task, c10::Device device);

  LaunchThread* thread_;
  bool simulates_;
  /// Past so many bytes it hands over nothing more.
  int64_t maxBytes_;
  bool isReversible_ = true;
  // These grow while the thread runs, so it reaches their items only through pointers.
  std::deque<Slot> slots_;
  std::deque<Task> tasks_;
  /// For each buffer, the last task that uses it.
  std::vector<size_t> lastUses_;
  /// The buffers that are yet to be freed, and the graph's bytes when they were last looked at.
  std::vector<int> held_;
  int64_t bytesAtLastLook_ = 0;
  Task start_;

  alignas(64) std::atomic<size_t> taken_ = 0;
  Task* lastTaken_ = &start_;
  std::exception_ptr failure_;
};

}  // namespace bide
