#include "runtime/replay/piece.h"

#include <c10/core/StreamGuard.h>

#include "runtime/replay/simulated_graph.h"

namespace bide {

using compiler::Plan;

namespace {

std::atomic<int64_t> capturedSteps = 0;

std::string firstLineOf(const std::exception& error) {
  std::string_view text = error.what();
  return std::string(text.substr(0, text.find('\n')));
}

}  // namespace

int64_t Piece::stepsCaptured() { return capturedSteps; }

void Piece::capture(const Frame& frame, const MemoryPlan& memory, const Arena& arena, char* base) {
  const Program& program = *frame.program;
  bool isCuda = program.device.is_cuda();
  size_t step = begin_;
  try {
    c10::StreamGuard stream(arena.captureStream());
    std::optional<gpu::Queue> queue;
    if (isCuda) queue.emplace(arena.captureStream());
    // The simulator makes the calls at each launch, and so needs their arguments for longer.
    auto frozen =
        isCuda ? std::shared_ptr<const Frame>(std::shared_ptr<void>(), &frame) : std::make_shared<Frame>(frame);
    graph_ = isCuda ? gpu::beginCudaGraph(arena.captureStream()) : beginSimulatedGraph();
    capturedSteps += static_cast<int64_t>(end_ - begin_);
    for (; step < end_; ++step) {
      const auto& action = program.plan.steps[step].action;
      if (const auto* launch = std::get_if<Plan::Launch>(&action)) {
        gpu::DeviceGraph::Launch arguments{launch->kernel.get(), isCuda ? program.functions[step].get() : nullptr,
                                           launch->kernel->tasks.evaluate(frame.symbols), launch->count};
        frame.fill(*launch, arguments.words);
        launches_.push_back({step, arguments.blocks != 0 ? graph_->add(arguments) : nullptr, arguments});
        counts_[&counterOf(Metric::KernelLaunches)] += arguments.blocks != 0 ? 1 : 0;
      } else if (const auto* copy = std::get_if<Plan::Copy>(&action)) {
        addCopy(step, copy->to, copy->from,
                {frame.addresses[copy->to], frame.addresses[copy->from], frame.bytesOf(copy->to)});
      } else {
        addCall(frozen, step, memory, base, queue);
      }
    }
    --step;
    graph_->instantiate();
  } catch (const std::exception& error) {
    discard();
    throw CaptureFailure(step, firstLineOf(error));
  }
  counts_[&counterOf(Metric::GraphLaunches)] = 1;
  counts_[&counterOf(Metric::GraphSteps)] = static_cast<int64_t>(end_ - begin_);
  count(Metric::GraphCaptures);
}

void Piece::addCall(const std::shared_ptr<const Frame>& frame, size_t step, const MemoryPlan& memory, char* base,
                    const std::optional<gpu::Queue>& queue) {
  const auto& call = std::get<Plan::Call>(frame->program->plan.steps[step].action);
  c10::SmallVector<void*, 4> targets;
  for (const compiler::View& view : call.results) {
    const MemoryPlan::Place& place = memory.slots[view.buffer];
    bool isStaged = place.isStaging && place.bytes == frame->bytesOf(view.buffer);
    targets.push_back(isStaged ? base + place.offset : frame->addresses[view.buffer]);
  }
  PlacedCall placed(memory.allocations[step], targets, base + memory.workspaces[step]);
  graph_->add(
      [frame, &call, placed, queue, held = queue ? &held_ : nullptr] { placed.run(*frame, call, queue, held); });
  ++counts_[frame->opOf(call).counter];
  for (size_t i = 0; i < targets.size(); ++i) {
    int slot = call.results[i].buffer;
    if (targets[i] != frame->addresses[slot])
      addCopy(step, slot, -1, {frame->addresses[slot], targets[i], frame->bytesOf(slot)});
  }
}

void Piece::addCopy(size_t step, int to, int from, gpu::DeviceGraph::Copy arguments) {
  copies_.push_back({step, to, from, arguments.bytes != 0 ? graph_->add(arguments) : nullptr, arguments});
}

void Piece::update(const Frame& frame) {
  size_t step = begin_;
  try {
    for (Launch& launch : launches_) {
      step = launch.step;
      const auto& planned = std::get<Plan::Launch>(frame.program->plan.steps[step].action);
      frame.fill(planned, words_);
      int64_t blocks = planned.kernel->tasks.evaluate(frame.symbols);
      TORCH_CHECK((blocks != 0) == (launch.node != nullptr), "it has elements only in some runs");
      if (blocks == 0 || (blocks == launch.arguments.blocks && words_ == launch.arguments.words)) continue;
      launch.arguments.blocks = blocks;
      launch.arguments.words = words_;
      graph_->update(launch.node, launch.arguments);
    }
    for (Copy& copy : copies_) {
      step = copy.step;
      gpu::DeviceGraph::Copy now{frame.addresses[copy.to],
                                 copy.from >= 0 ? frame.addresses[copy.from] : copy.arguments.from,
                                 frame.bytesOf(copy.to)};
      TORCH_CHECK((now.bytes != 0) == (copy.node != nullptr), "it has elements only in some runs");
      if (now.bytes != 0 && std::exchange(copy.arguments, now) != now) graph_->update(copy.node, now);
    }
  } catch (const c10::Error& error) {
    discard();
    throw CaptureFailure(step, firstLineOf(error));
  }
}

void Piece::launch(c10::Stream stream) {
  graph_->launch(stream);
  for (auto [counter, amount] : counts_) count(*counter, amount);
}

void Piece::discard() {
  if (graph_) capturedSteps -= static_cast<int64_t>(end_ - begin_);
  graph_.reset();
  held_.clear();
  launches_.clear();
  copies_.clear();
  counts_.clear();
}

}  // namespace bide
