#include "tracer/lookahead.h"

#include <c10/core/StreamGuard.h>

namespace bide {
namespace {

/// A shorter graph is recorded in less time than the GPU would gain.
constexpr size_t kFewestNodes = 32;
/// Each visit has a fixed cost, so there is one for this many nodes.
constexpr size_t kNodesPerVisit = 8;

}  // namespace

void Binding::catchUp(const Graph& graph) {
  for (; buffers_ < graph.buffers.size(); ++buffers_) {
    if (graph.buffers[buffers_]->input) run.bind(static_cast<int>(buffers_), graph.buffers[buffers_]->memory.get());
  }
  for (; scalars_ < graph.scalars.size(); ++scalars_) run.scalars()[scalars_] = graph.scalars[scalars_];
}

void Lookahead::follow(const Graph& graph) {
  if (!expected_) return;
  size_t depth = graph.nodes.size();
  if (depth > expected_->path.size() || expected_->path[depth - 1] != graph.nodes.back().place) return drop();
  for (; operandsMatched_ < graph.operands.size(); ++operandsMatched_) {
    if (expected_->offsets.of(operandsMatched_).constant != graph.operands[operandsMatched_].offset) return drop();
  }
  if (depth % kNodesPerVisit != 0) return;
  if (!binding_) {
    std::shared_ptr<const Program> program = expected_->program.lock();
    if (!program) return drop();
    binding_ = std::make_unique<Binding>(std::move(program));
  }
  const Program& program = binding_->run.program();
  size_t end = binding_->run.stepsTaken();
  while (end < program.plan.firstInputWrite && std::cmp_less_equal(program.nodesNeeded[end], depth)) ++end;
  if (end == binding_->run.stepsTaken()) return;
  try {
    CleanDispatch clean;
    c10::StreamGuard stream(graph.stream);
    binding_->catchUp(graph);
    binding_->run.advance(end, graph.stream);
  } catch (const std::exception&) {
    // The flush meets the same error, if it is one, and knows what to do about it.
    drop();
  }
}

std::unique_ptr<Binding> Lookahead::claim(const Variant& variant, const Program* program) {
  bool foreseen = binding_ && expected_.get() == &variant && &binding_->run.program() == program;
  std::unique_ptr<Binding> binding = foreseen ? std::move(binding_) : nullptr;
  drop();
  return binding;
}

void Lookahead::expectAfter(const std::shared_ptr<Variant>& flushed) {
  if (std::shared_ptr<Variant> last = last_.lock()) {
    last->successorIsSteady = last->successor.lock() == flushed;
    last->successor = flushed;
  }
  last_ = flushed;
  std::shared_ptr<Variant> next = flushed->successor.lock();
  if (!next || !flushed->successorIsSteady || next->path.size() < kFewestNodes || next->offsets.hasSymbols()) return;
  std::shared_ptr<const Program> program = next->program.lock();
  if (program && program->target.isGpu()) expected_ = std::move(next);
}

void Lookahead::drop() {
  expected_.reset();
  binding_.reset();
  operandsMatched_ = 0;
}

}  // namespace bide
