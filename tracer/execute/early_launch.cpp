#include "tracer/execute/early_launch.h"

namespace bide {
namespace {

/// A shorter graph is recorded in less time than the GPU would gain.
constexpr size_t kFewestNodes = 32;
/// Each visit has a fixed cost, so there is one for this many nodes.
constexpr size_t kNodesPerVisit = 8;
/// An op on a longer list takes Python long enough for the GPU to run dry.
constexpr size_t kLongList = 16;

}  // namespace

void Binding::catchUp(const Graph& graph) {
  for (; buffers_ < graph.buffers.size(); ++buffers_) {
    if (graph.buffers[buffers_]->input) run.bind(static_cast<int>(buffers_), graph.buffers[buffers_]->memory.get());
  }
  for (; scalars_ < graph.scalars.size(); ++scalars_) run.scalars()[scalars_] = graph.scalars[scalars_];
}

void Lookahead::follow(const Graph& graph) {
  if (!expected_) return;
  bool isUrgent =
      launcher_ != nullptr && (launcher_->awaitsCaller() || graph.operandsOf(graph.nodes.back()).size() > kLongList);
  if (!isUrgent && graph.nodes.size() % kNodesPerVisit != 0) return;
  if (!forecast_) forecast_.emplace(*expected_);
  if (!forecast_->check(graph)) return drop();
  if (!binding_) {
    std::shared_ptr<const Program> program = expected_->program.lock();
    if (!program) return drop();
    binding_ = std::make_unique<Binding>(std::move(program));
    binding_->run.symbols() = forecast_->symbols();
    if (expected_->sizes.isGeneral()) binding_->run.ops().resize(expected_->path.size());
    binding_->foreseen = true;
    launcher_ = &Launcher::get();
    launcher_->start(binding_->run, graph.stream);
  }
  size_t depth = forecast_->nodesBorneOut();
  const Program& program = binding_->run.program();
  while (stepsAllowed_ < program.firstInputWrite && std::cmp_less_equal(program.nodesNeeded[stepsAllowed_], depth)) {
    ++stepsAllowed_;
  }
  bindSizes(graph, depth);
  binding_->catchUp(graph);
  launcher_->allow(stepsAllowed_);
}

/// Writes only what no step has been allowed to read.
void Lookahead::bindSizes(const Graph& graph, size_t depth) {
  Run& run = binding_->run;
  for (size_t i = 0; i < run.symbols().size(); ++i) {
    if (run.symbols()[i] != forecast_->symbols()[i]) run.symbols()[i] = forecast_->symbols()[i];
  }
  for (; !run.ops().empty() && nodesBound_ < depth; ++nodesBound_)
    run.ops()[nodesBound_] = graph.nodes[nodesBound_].signature().eager.get();
}

std::unique_ptr<Binding> Lookahead::claim(const Variant& variant, const Program* program) {
  // After an error the flush starts afresh. It meets the same error, if it was one, and knows what to do about it.
  bool foreseen = binding_ && std::exchange(launcher_, nullptr)->stop() && expected_.get() == &variant &&
                  &binding_->run.program() == program;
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
  if (!next || !flushed->successorIsSteady || next->path.size() < kFewestNodes) return;
  std::shared_ptr<const Program> program = next->program.lock();
  if (program && program->target.isGpu()) expected_ = std::move(next);
}

void Lookahead::drop() {
  if (launcher_ != nullptr) std::exchange(launcher_, nullptr)->stop();
  forecast_.reset();
  expected_.reset();
  binding_.reset();
  stepsAllowed_ = 0;
  nodesBound_ = 0;
}

}  // namespace bide
